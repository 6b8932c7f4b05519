"""Stands in for a schema registry and an OAuth token endpoint, and runs Confluent's serializers.

It prints its address, then answers each line of JSON on stdin with one on stdout. `registry.rs` has
the other end. The arguments, if any, are the user and the password that it asks for.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool

Json = Any
LOGIN = ":".join(sys.argv[1:])
TOKEN_SECONDS = 3
PRIMITIVES = {"int8": "int", "int16": "int", "int32": "int", "int64": "long"}


class Registry(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Routes)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        # A schema's id, and its version in a subject, are its place in the list plus one.
        self.schemas: list[Json] = []
        self.subjects: dict[str, list[Json]] = {}
        # The status of every answer, or 0 to hang up without one.
        self.outage: int | None = None
        self.misses = 0
        self.asked: list[str] = []
        # The texts of .proto files, by their names.
        self.protos: dict[str, str] = {}

    def answer(self, path: list[str], posted: Json) -> tuple[int, Json]:
        if posted and posted.get("schemaType") == "PROTOBUF":
            # The serializer posts a descriptor, and a registry answers with the file's text.
            name = FileDescriptorProto.FromString(base64.b64decode(posted["schema"])).name
            posted = {**posted, "schema": self.protos[name]}
        match path:
            case ["subjects", subject, "versions"] | ["subjects", subject] if posted:
                versions = self.subjects.setdefault(subject, [])
                for known in (self.schemas, versions):
                    if posted not in known:
                        known.append(posted)
                return 200, self.version(subject, versions.index(posted) + 1)
            case ["subjects", subject, "versions", version]:
                return 200, self.version(subject, int(version))
            case ["schemas", "ids", _] if self.misses:
                self.misses -= 1
                return 404, {"error_code": 40403, "message": "Schema not found"}
            case ["schemas", "ids", number] if 0 < int(number) <= len(self.schemas):
                return 200, self.schemas[int(number) - 1]
            case ["schemas", "ids", number] if int(number) < 2**31:
                return 404, {"error_code": 40403, "message": "Schema not found"}
        return 404, {"error_code": 404, "message": "Not found"}

    def version(self, subject: str, version: int) -> Json:
        schema = self.subjects[subject][version - 1]
        number = self.schemas.index(schema) + 1
        return {**schema, "id": number, "subject": subject, "version": version}


def token(form: bytes) -> tuple[int, Json]:
    """An unsigned JWT, which a broker takes unless it is given a validator."""
    if form != b"grant_type=client_credentials&scope=kafka":
        return 400, {"error": "invalid_request"}
    claims = {"sub": sys.argv[1], "exp": time.time() + TOKEN_SECONDS}
    parts = [base64.urlsafe_b64encode(json.dumps(it).encode()) for it in ({"alg": "none"}, claims)]
    text = b".".join([*parts, b""]).replace(b"=", b"").decode()
    return 200, {"access_token": text, "token_type": "Bearer", "expires_in": TOKEN_SECONDS}


class Routes(BaseHTTPRequestHandler):
    server: Registry

    def do_GET(self) -> None:
        posted = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        expected = f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        if self.server.outage == 0:
            return
        if self.server.outage:
            status, body = self.server.outage, {"error_code": 50001, "message": "Out of order"}
        elif LOGIN and self.headers.get("Authorization") != expected:
            status, body = 401, {"error_code": 401, "message": "Unauthorized"}
        elif self.path == "/token":
            self.server.asked.append(self.path)
            status, body = token(posted)
        elif self.path.startswith("/subjects/deleted/") and "deleted=true" not in self.path:
            status, body = 404, {"error_code": 40401, "message": "Subject not found"}
        else:
            path = [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
            with self.server.lock:
                if path[0] == "schemas":
                    self.server.asked.append(self.path)
                status, body = self.server.answer(path, posted and json.loads(posted))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_POST = do_GET

    def log_message(self, *_: object) -> None:
        pass


def avro_type(connect: Json, named: set[str]) -> Json:
    """A Kafka Connect schema in Avro, with the annotations that Confluent's converter gives it."""
    kind, name, parameters = connect["type"], connect.get("name"), connect.get("parameters")
    avro: Json = {"type": PRIMITIVES.get(kind, kind)}
    if kind in ("int8", "int16"):
        avro["connect.type"] = kind
    if name:
        avro["connect.name"] = name
    if parameters:
        avro["connect.parameters"] = parameters
    if name == "org.apache.kafka.connect.data.Decimal":
        precision = int(parameters.get("connect.decimal.precision", 64))
        avro |= {"logicalType": "decimal", "scale": int(parameters["scale"])}
        avro |= {"precision": precision}
    if kind == "array":
        avro["items"] = avro_type(connect["items"], named)
    elif kind == "struct" and name in named:
        avro = name
    elif kind == "struct":
        named.add(name)
        namespace, _, short = name.rpartition(".")
        fields = [avro_field(field, named) for field in connect["fields"]]
        avro |= {"type": "record", "namespace": namespace, "name": short, "fields": fields}
    elif len(avro) == 1:
        avro = avro["type"]
    if not connect["optional"]:
        return avro
    # A default must be of the union's first type.
    return [avro, "null"] if "default" in connect else ["null", avro]


def avro_field(connect: Json, named: set[str]) -> Json:
    field = {"name": connect["field"], "type": avro_type(connect, named)}
    if connect["optional"] or "default" in connect:
        field["default"] = connect.get("default")
    return field


def avro_value(connect: Json, value: Json) -> Json:
    """What Kafka Connect had before it wrote this JSON."""
    match connect["type"]:
        case _ if value is None:
            return None
        case "struct":
            return {f["field"]: avro_value(f, value[f["field"]]) for f in connect["fields"]}
        case "array":
            return [avro_value(connect["items"], item) for item in value]
        case "bytes":
            return base64.b64decode(value)
        case "float" | "double":
            return float(value)
    return value


class Writer:
    def __init__(self, url: str) -> None:
        login = {"basic.auth.user.info": LOGIN} if LOGIN else {}
        self.client = SchemaRegistryClient({"url": url, **login})

    def write(self, topic: str, part: str, schema: Json, value: Json, references: Json) -> Json:
        references = [SchemaReference(name, subject, 1) for name, subject in references.items()]
        serializer = AvroSerializer(self.client, Schema(json.dumps(schema), "AVRO", references))
        return serializer(value, SerializationContext(topic, MessageField(part)))

    def write_protobuf(self, topic: str, part: str, files: Json, name: str, value: Json) -> Json:
        with tempfile.TemporaryDirectory() as folder:
            for path, text in files.items():
                Path(folder, path).parent.mkdir(exist_ok=True)
                Path(folder, path).write_text(text)
            protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports"]
            subprocess.run([*protoc, "-oall", *files], cwd=folder, check=True)
            compiled = FileDescriptorSet.FromString(Path(folder, "all").read_bytes())
        pool = DescriptorPool()
        for file in compiled.file:
            pool.Add(file)
        kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
        context = SerializationContext(topic, MessageField(part))
        return ProtobufSerializer(kind, self.client)(json_format.ParseDict(value, kind()), context)

    def read(self, topic: str, record: list[int]) -> Json:
        """Values that JSON lacks become Python's text for them."""
        context = SerializationContext(topic, MessageField.VALUE)
        value = AvroDeserializer(self.client)(bytes(record), context)
        return json.loads(json.dumps(value, default=str))

    def convert(self, topic: str, part: str, wrapped: bytes | None) -> Json:
        if wrapped is None:
            return None
        schema, payload = (json.loads(wrapped)[name] for name in ("schema", "payload"))
        return self.write(topic, part, avro_type(schema, set()), avro_value(schema, payload), {})

    def relay(self, brokers: str, topics: dict[str, str]) -> None:
        """Copies each topic of JSON with schemas into its twin of Avro, for ever."""
        consumer = Consumer({"bootstrap.servers": brokers, "group.id": "relay"})
        producer = Producer({"bootstrap.servers": brokers, "enable.idempotence": True})
        consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING) for topic in topics])
        while True:
            # A record without a value counts as false.
            if (record := consumer.poll(1)) is not None and not record.error():
                twin = topics[str(record.topic())]
                key = self.convert(twin, "key", record.key())
                producer.produce(twin, self.convert(twin, "value", record.value()), key)
                producer.flush()


def bytes_or_object(fields: dict[str, Json]) -> Json:
    return base64.b64decode(fields["base64"]) if "base64" in fields else fields


def main() -> None:
    def end(failure: threading.ExceptHookArgs) -> None:
        traceback.print_exception(failure.exc_value)
        os._exit(1)

    threading.excepthook = end
    # The clients would send even what is for loopback to a proxy.
    os.environ["no_proxy"] = "*"
    registry = Registry()
    threading.Thread(target=registry.serve_forever, daemon=True).start()
    writer = Writer(registry.url)
    print(json.dumps(registry.url), flush=True)
    for line in sys.stdin:
        answer: Json = None
        match json.loads(line, object_hook=bytes_or_object):
            case {"write": arguments}:
                answer = list(writer.write(*arguments))
            case {"read": arguments}:
                answer = writer.read(*arguments)
            case {"protobuf": arguments}:
                registry.protos |= arguments[2]
                answer = list(writer.write_protobuf(*arguments))
            case {"relay": arguments}:
                threading.Thread(target=writer.relay, args=arguments, daemon=True).start()
            case {"outage": status}:
                registry.outage = status
            case {"misses": count}:
                registry.misses = count
            case {"asked": _}:
                answer = registry.asked
            case {"register": [subject, posted]}:
                path = ["subjects", subject, "versions"]
                answer = registry.answer(path, posted)[1]["id"]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
