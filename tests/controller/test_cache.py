from relight.controller.cache import Cache


def node(uid, version):
    return {"metadata": {"name": "n1", "uid": uid, "resourceVersion": str(version)}}


def test_late_answers_neither_undo_a_change_nor_bring_an_object_back():
    cache = Cache()

    def put(body, gone=False):
        return cache.put(cache.nodes, "n1", body, gone=gone)

    assert [put(node("a", 10)), put(node("a", 9))] == [True, False]
    assert [put(node("a", 11), gone=True), put(node("a", 10))] == [True, False]
    assert [put(node("b", 12)), put(node("a", 11), gone=True)] == [True, False]
    assert cache.nodes == {"n1": node("b", 12)}
