"""A Rust test starts the server, with authentication on and a table `t (k INT)`."""

import base64
import io
import json
import os
import urllib.error
import urllib.request

import jsonschema
import openapi_spec_validator
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROWS = "/v1/tables/{table}/rows"
LOGIN = f"{os.environ['KEELSTORE_USER']}:{os.environ['KEELSTORE_PASSWORD']}"
AUTHORIZATION = {"Authorization": f"Basic {base64.b64encode(LOGIN.encode()).decode()}"}


def send(method, path, body=None, headers=AUTHORIZATION):
    url = os.environ["KEELSTORE_URL"] + path.format(table="t", file="main.js")
    request = urllib.request.Request(url, body, headers, method=method.upper())
    try:
        response = urllib.request.urlopen(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers.get_content_type(), response.read()


SPEC = json.loads(send("get", "/openapi.json")[2])
OPERATIONS = [(method, path) for path, item in SPEC["paths"].items() for method in item]


def call(method, path, body=None, query="", headers=AUTHORIZATION):
    """Checks that the answer is as described."""
    status, media_type, answer = send(method, path + query, body, headers)
    described = SPEC["components"]["responses"]["Error"]
    if status == 200:
        described = SPEC["paths"][path][method]["responses"]["200"]
    content = described["content"]
    assert media_type in content or "*/*" in content
    if media_type == "application/json":
        answer = json.loads(answer)
        jsonschema.validate(answer, content[media_type]["schema"])
    return status, media_type, answer


def of_type(media_type):
    return {**AUTHORIZATION, "Content-Type": media_type}


def test_it_is_openapi():
    openapi_spec_validator.validate(SPEC)


def test_it_has_the_routes_that_the_server_lists():
    message = json.loads(send("get", "/none")[2])["error"]["message"]
    assert set(message.removeprefix("the routes are ").split(", ")) == set(SPEC["paths"])


@pytest.mark.parametrize(("method", "path"), OPERATIONS)
def test_a_route_has_its_method_and_its_security(method, path):
    status = call(method, path)[0]
    assert status == 200 if method == "get" else status in (400, 415)
    is_open = SPEC["paths"][path][method].get("security") == []
    assert call(method, path, headers={})[0] == (200 if is_open else 401)
    assert send("get" if method == "post" else "post", path)[0] == 405


def test_a_statement_takes_each_field_and_gives_each_format():
    operation = SPEC["paths"]["/v1/sql"]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    settings = {"statement_timeout": "30s", "timezone": "UTC", "search_path": "public"}
    request = {**schema["examples"][0], **settings, "use_materialized_views": False}
    request["settings"] = {"app.seller_id": "7"}
    assert set(request) == set(schema["properties"])
    jsonschema.validate(request, schema)
    body, headers = json.dumps(request).encode(), of_type("application/json")
    assert call("post", "/v1/sql", body, headers=headers)[2]["rows"] == [[42]]
    for media_type in operation["responses"]["200"]["content"]:
        answer = call("post", "/v1/sql", body, headers={**headers, "Accept": media_type})
        assert answer[:2] == (200, media_type)
    other = json.dumps({**request, "other": 1}).encode()
    assert call("post", "/v1/sql", other, headers=headers)[0] == 400


def test_a_write_takes_each_format():
    table, stream, parquet = pa.table({"k": [1]}), io.BytesIO(), io.BytesIO()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write(table)
    pq.write_table(table, parquet)
    bodies = {
        "application/json": b'[{"k": 1}]',
        "application/x-ndjson": b'{"k": 1}',
        "text/csv": b"k\n1",
        "application/vnd.apache.arrow.stream": stream.getvalue(),
        "application/vnd.apache.parquet": parquet.getvalue(),
    }
    assert set(bodies) == set(SPEC["paths"][ROWS]["post"]["requestBody"]["content"])
    for media_type, body in bodies.items():
        assert call("post", ROWS, body, headers=of_type(media_type))[2]["rows"] == 1


def test_a_write_has_the_options_that_the_server_lists():
    error = call("post", ROWS, b"k\n1", "?other=1", of_type("text/csv"))[2]["error"]
    parameters = SPEC["paths"][ROWS]["post"]["parameters"]
    described = {it["name"] for it in parameters if it["in"] == "query"}
    assert set(error["message"].split("the options are ")[1].split(", ")) == described
