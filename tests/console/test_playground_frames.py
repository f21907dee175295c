import json

import msgspec

from bridge.admin.console.messages import MAX_MARKDOWN_LENGTH, render_markdown
from bridge.admin.console.playground_frames import FrameBuilder


def build_artifact_response(*parts, **fields):
    update = {"taskId": "t", "contextId": "c", "artifact": {"artifactId": "a", "parts": parts}, **fields}
    return json.dumps({"result": {"artifactUpdate": update}}).encode()


def test_chunks_are_appended_as_text_and_the_whole_answer_is_rendered_after_the_last():
    builder = FrameBuilder()
    first = builder.build_frame(build_artifact_response({"text": "**bo"}))
    middle = builder.build_frame(build_artifact_response({"text": "l"}, append=True))
    last = builder.build_frame(build_artifact_response({"text": "d**"}, append=True, lastChunk=True))
    assert (middle.messages, middle.chunk.text) == ([], "l")
    assert "<strong>bold</strong>" in last.messages[0]
    for frame in (first, last):
        assert f'id="{middle.chunk.element_id}"' in frame.messages[0]
    assert not builder.is_final


def test_file_from_an_agent_is_a_download_whatever_its_media_type():
    part = {"raw": "PGI+", "mediaType": "text/html", "filename": '"><b>.html'}
    frame = FrameBuilder().build_frame(build_artifact_response(part, {"url": "javascript:alert(1)"}))
    [html] = msgspec.json.decode(msgspec.json.encode(frame))["messages"]
    assert 'href="data:application/octet-stream;base64,PGI+"' in html
    assert html.count("href=") == 1
    assert "<b>" not in html


def test_text_above_the_markdown_limit_is_escaped_verbatim():
    html = render_markdown("**<b>**" + "x" * MAX_MARKDOWN_LENGTH)
    assert html.startswith('<p class="verbatim">**&lt;b&gt;**x')
