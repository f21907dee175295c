"""Converts tools and results to the types of the `mcp` package, which is slow to import."""

from base64 import b64encode
from collections.abc import Iterable
from typing import Any

from mcp import types

from bridge.protocol.media_types import BINARY_MEDIA_TYPE
from bridge.tools.results import ContentFile, ToolResult
from bridge.tools.specs import ToolSpec

# The image formats that models accept. A host may fail the whole conversation on another one.
_IMAGE_SIGNATURES = {
    "image/png": b"\x89PNG\r\n\x1a\n",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}


def convert_tools(tools: Iterable[ToolSpec[Any]]) -> types.ListToolsResult:
    return types.ListToolsResult(
        tools=[
            types.Tool(
                name=tool.name,
                description=tool.description,
                input_schema=tool.input_schema,
                annotations=types.ToolAnnotations(read_only_hint=tool.read_only, open_world_hint=True),
            )
            for tool in tools
        ]
    )


def convert_result(result: ToolResult) -> types.CallToolResult:
    return types.CallToolResult(
        content=[types.TextContent(text=result.text), *map(_convert_file, result.files)],
        is_error=result.is_error,
    )


def _convert_file(file: ContentFile) -> types.ImageContent | types.EmbeddedResource:
    uri, media_type, content = file
    if isinstance(content, str):
        return types.EmbeddedResource(
            resource=types.TextResourceContents(uri=uri, mime_type=media_type, text=content)
        )
    encoded = b64encode(content).decode()
    if media_type.startswith("image/"):
        for image_type, signature in _IMAGE_SIGNATURES.items():
            if content.startswith(signature):
                return types.ImageContent(data=encoded, mime_type=image_type)
        media_type = BINARY_MEDIA_TYPE
    return types.EmbeddedResource(
        resource=types.BlobResourceContents(uri=uri, mime_type=media_type, blob=encoded)
    )
