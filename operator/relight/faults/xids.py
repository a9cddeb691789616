"""The table's rows for NVIDIA's Xid codes. The codes and their meanings follow NVIDIA's Xid catalog."""

from collections.abc import Iterable, Iterator

from relight.faults.finding import Finding, row

LAST_DEFINED = 176
NVLINK5 = range(144, 151)

_RESET = "Reset the GPU or reboot the node."
_SANITIZE = "If it repeats, run the job under compute-sanitizer."
_RESTART = "Restart the ranks; if it repeats, send nvidia-bug-report.sh's output to NVIDIA."

_NODE: list[tuple[Iterable[int], str]] = [
    ([46, 158], f"The GPU timed out and does no more work. {_RESET}"),
    ([48], "GPU memory had a double-bit ECC error. A reset remaps the row; replace the GPU if it repeats."),
    ([62], f"The GPU's power management controller halted. {_RESET}"),
    ([64], "A bad row of GPU memory could not be remapped. Reboot, and replace the GPU if it repeats."),
    ([74], f"NVLink reported an error. {_RESET} Check the link's far end too."),
    ([79], "The GPU fell off the bus. Power-cycle the node, then check its power supply and cooling."),
    ([95], f"A memory error was not contained, so every process on the GPU is affected. {_RESET}"),
    ([110], "The GPU raised a security fault. Undo recent hardware changes and power-cycle the node."),
    ([119], f"The GPU's GSP firmware stopped answering. {_RESET} Check that driver and firmware match."),
    ([120], f"The GPU's GSP firmware crashed. {_RESET} Check that driver and firmware match."),
    ([136], f"An NVLink failed to train. {_RESET} If it repeats, check the connectors."),
    ([140], f"The driver could not handle an ECC error. {_RESET}"),
    ([143], f"The GPU failed to initialise. {_RESET}"),
    ([155], f"Software took an NVLink down. {_RESET}"),
    ([156], f"Part of the GPU was retired, which takes effect at a reset. {_RESET}"),
]
_APPLICATION: list[tuple[Iterable[int], str]] = [
    ([8], f"A GPU channel made no progress in time, as with an endless kernel. {_SANITIZE}"),
    ([11, 25, 32], f"The GPU was sent an invalid command stream. {_RESTART}"),
    ([13], f"A kernel ran an illegal instruction or went out of range. {_SANITIZE}"),
    ([31], f"A kernel touched an unmapped address. {_SANITIZE}"),
    ([43], "The driver stopped one process after its own fault. The GPU is still usable; read the trainer's log."),
    ([69], f"The graphics engine was given an invalid method or value. {_RESTART}"),
    ([94], "A memory error was contained to one process. Restart the ranks; the GPU is still usable."),
    ([137], f"A kernel made an illegal access to a peer GPU over NVLink. {_SANITIZE}"),
    ([39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)], f"A copy engine raised an exception. {_RESTART}"),
    (
        [60, 68, 82, 83, 84, 86, 88, 89, *range(96, 106), 139, 142],
        f"A video, JPEG or optical-flow engine raised an exception. Check the input media. {_RESTART}",
    ),
]
_RESTART_ONLY: list[tuple[Iterable[int], str]] = [
    ([80], "Commands were corrupted on their way to the GPU. Restart the ranks; if it repeats, check the PCIe link."),
    ([109], "A context switch timed out. Restart the ranks; a repeat points at the node."),
    ([151], "Key rotation failed under confidential computing. Restart the virtual machine."),
    ([159], f"The link between CPU and GPU reported an error, often after a bad unified-memory access. {_RESTART}"),
    ([166, 170], f"Encrypted NVLink traffic failed under confidential computing. {_RESTART}"),
    ([167], "A PCIe request timed out. Restart the ranks; an Xid 154 says whether the GPU needs a reset."),
    ([169], "The GPU's security controller halted. Restart the ranks; an Xid 154 says whether it needs a reset."),
    ([173], "The chip-to-chip link failed. Restart the ranks; an Xid 154 says whether the GPU needs a reset."),
]
_RECORD: list[tuple[Iterable[int], str]] = [
    ([14, 106, 107], "A test message. Nothing to do."),
    ([37, 38, 44, 66, 67], "The graphics firmware reported an error that needs no action by itself."),
    ([45], "The driver cleaned up after a killed process or an earlier fault. Look at the Xids beside it."),
    ([54], "The GPU's auxiliary power is not connected. Check its power cables."),
    ([61], "The GPU's power management controller hit a breakpoint and went on."),
    ([63], "A bad row of GPU memory will be remapped at the next reset. Plan one."),
    ([78], "A virtual GPU could not start. Match the guest's driver to the host's."),
    ([92], "GPU memory is correcting many single-bit errors. Watch for Xid 48."),
    ([93], "The GPU's InfoROM was written more often than its wear limit allows. Jobs are not affected."),
    ([108], "A peer GPU could not translate an address. Look for Xid 137."),
    ([121], "The chip-to-chip link corrected an error. Jobs are not affected."),
    ([141], "CUDA's fast path reported an error that needs no action by itself."),
    (NVLINK5, "NVLink reported a non-fatal error. Watch for a fatal one."),
    ([152, 153], "The deep-learning accelerator reported an error. The GPU is not affected."),
    ([154], "The driver asks for no recovery action any more."),
    ([157, 161], "A faulty part of the GPU could not be retired for lack of spares. Ask the vendor about a repair."),
    ([160], "A memory channel will be retired at the next reset. Plan one."),
    ([162, 163, 164, 165], "The power-smoothing circuit changed state or is wearing out. Jobs are not affected."),
    ([168], "The GPU has less usable memory, because of errors in a protected region. Plan a reset."),
    ([171], "Detail of the Xid 48 beside it: the error is in DRAM."),
    ([172], "Detail of the Xid 48 beside it: the error is in SRAM, which cannot be remapped."),
]
_RECOVERY_ACTIONS = {
    "reset": f"The driver asks for a GPU reset after an earlier fault. {_RESET}",
    "reboot": "The driver asks for a reboot after an earlier fault. Reboot the node.",
    "drain": "The driver asks that work leave this GPU. Reset it once it is idle.",
}


def _xid(code: int, blame: str, tier: str | None, advice: str, *, variant: str = "") -> Finding:
    cause = f"xid-{code}" if 1 <= code <= LAST_DEFINED else "xid-unknown"
    return row(f"xid-{code}{variant}", "xid", cause, blame, tier, advice, code=code)


def default(code: int) -> Finding:
    """A code with no documented action never takes a node out of service."""
    return _xid(code, "none", "Process", f"NVIDIA documents no action for this code. {_RESTART}")


def _documented() -> Iterator[Finding]:
    for group, blame, tier in (
        (_NODE, "node", "Node"),
        (_APPLICATION, "application", "Process"),
        (_RESTART_ONLY, "none", "Process"),
        (_RECORD, "none", None),
    ):
        yield from (_xid(code, blame, tier, advice) for codes, advice in group for code in codes)
    for code in NVLINK5:
        yield _xid(code, "node", "Node", f"NVLink reported a fatal error. {_RESET}", variant="-fatal")
    for action, advice in _RECOVERY_ACTIONS.items():
        yield _xid(154, "node", "Node", advice, variant=f"-{action}")


ROWS = tuple({each.mode: each for each in (*map(default, range(1, LAST_DEFINED + 1)), *_documented())}.values())
