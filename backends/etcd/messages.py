"""python-etcd3's messages, in a descriptor pool of their own.

Importing `etcd3` would put `auth.proto`, `kv.proto` and `rpc.proto` into protobuf's default pool,
where they clash with an application's files of the same names, and with other etcd clients.
"""

import ast
import importlib.util
import types
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory


def _load() -> Any:
    package = importlib.util.find_spec("etcd3")
    folder = Path(package.origin).with_name("etcdrpc") if package and package.origin else None
    if folder is None or not folder.is_dir():
        raise ModuleNotFoundError(
            "python-etcd3 (the package python3-etcd3) is missing", name="etcd3"
        )
    pool = descriptor_pool.DescriptorPool()
    for name in ("auth", "kv", "rpc"):
        pool.AddSerializedFile(_descriptor(folder / f"{name}_pb2.py"))
    kinds = pool.FindFileByName("rpc.proto").message_types_by_name
    return types.SimpleNamespace(
        **{name: message_factory.GetMessageClass(kind) for name, kind in kinds.items()}
    )


def _descriptor(generated: Path) -> bytes:
    """Return the serialized descriptor, which is the longest literal in a generated module."""
    # Older generators wrote it as Latin-1 text instead of bytes.
    nodes = ast.walk(ast.parse(generated.read_bytes()))
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    longest = max((value for value in values if isinstance(value, bytes | str)), key=len)
    return longest.encode("latin-1") if isinstance(longest, str) else longest


etcdrpc = _load()
