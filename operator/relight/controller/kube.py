"""The API server, as plain dictionaries: building the client's models costs more than the requests do."""

import asyncio
import json
from collections.abc import Callable, Mapping
from typing import Any

import aiohttp

Object = dict[str, Any]

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
REQUEST_SECONDS = 10.0


class ApiError(Exception):
    """The API server refused a request. `status` is 0 where it did not answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Kube:
    def __init__(self, client: Any, *, may_write: Callable[[], bool] = lambda: True) -> None:
        """`client` is a `kubernetes.aio` ApiClient. `may_write` is asked before each write, to fence a late leader."""
        self._client = client
        self._may_write = may_write

    async def get(self, path: str, **query: str) -> Object:
        return await self._request("GET", path, query=query)

    async def create(self, path: str, body: Object) -> Object:
        return await self._request("POST", path, body=body)

    async def replace(self, path: str, body: Object) -> Object:
        return await self._request("PUT", path, body=body)

    async def patch(self, path: str, body: Object | list[Object]) -> Object:
        """A dictionary is a merge patch, a list a JSON patch. Either is conditional if it sets the resourceVersion."""
        return await self._request("PATCH", path, body=body, kind=JSON_PATCH if isinstance(body, list) else MERGE_PATCH)

    async def delete(self, path: str, options: Object | None = None) -> None:
        """Deleting what is gone succeeds."""
        try:
            await self._request("DELETE", path, body=options)
        except ApiError as error:
            if error.status != 404:
                raise

    async def _request(
        self,
        method: str,
        path: str,
        *,
        body: object = None,
        query: Mapping[str, str] | None = None,
        kind: str = "application/json",
    ) -> Object:
        if method != "GET" and not self._may_write():
            raise ApiError(0, "this replica does not hold the lease")
        method, url, headers, _, _ = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": kind},
            auth_settings=["BearerToken"],
        )
        try:
            response = await self._client.call_api(method, url, headers, body, _request_timeout=REQUEST_SECONDS)
            content = await response.read()
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError) as error:
            raise ApiError(0, f"no answer from the API server: {error!r}") from error
        if response.status >= 400:
            is_status = response.headers.get("Content-Type") == "application/json"
            raise ApiError(response.status, json.loads(content).get("message", "") if is_status else response.reason)
        answer: Object = json.loads(content)
        return answer
