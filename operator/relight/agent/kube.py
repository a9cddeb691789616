"""The two requests that the agent makes, on one kept-alive connection. A client library would double its memory."""

import http.client
import json
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import quote

TIMEOUT_SECONDS = 5.0


class ApiError(Exception):
    pass


class NodeClient:
    """Both methods return the node's conditions by type."""

    def __init__(self, node: str, *, host: str, port: int, account: Path) -> None:
        self._path = f"/api/v1/nodes/{quote(node, safe='')}"
        self._token = account / "token"
        context = ssl.create_default_context(cafile=account / "ca.crt")
        self._connection = http.client.HTTPSConnection(host, port, timeout=TIMEOUT_SECONDS, context=context)

    def get(self) -> dict[str, dict[str, Any]]:
        return self._request("GET", f"{self._path}?resourceVersion=0", None)

    def patch(self, conditions: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Conditions merge by type, so the kubelet's and other detectors' stay as they are."""
        return self._request(
            "PATCH", f"{self._path}/status", json.dumps({"status": {"conditions": conditions}}).encode()
        )

    def _request(self, method: str, path: str, body: bytes | None) -> dict[str, dict[str, Any]]:
        try:
            headers = {
                "Authorization": f"Bearer {self._token.read_text().strip()}",  # the kubelet rotates it
                "Content-Type": "application/strategic-merge-patch+json",
                "Accept": "application/json",
                "User-Agent": "relight-agent",
            }
            self._connection.request(method, path, body, headers)
            response = self._connection.getresponse()
            answer = response.read()
            if response.status != 200:
                raise ApiError(f"{method} answered {response.status}: {answer[:500].decode(errors='replace')}")
            return {each["type"]: each for each in json.loads(answer).get("status", {}).get("conditions") or []}
        except (OSError, ValueError, http.client.HTTPException) as error:
            self._connection.close()
            raise ApiError(f"{method} failed: {error!r}") from error
