"""Each limit of docs/limits.md is an error, in a process that could not survive going past it."""

import json
import os
import re
import struct
import textwrap

import numpy as np
import onnx
import pytest
from harness import run_python
from onnx import helper
from onnx_graphs import parse
from plait_files import Editor

import plait

# A sanitizer's shadow memory does not fit under a cap.
pytestmark = [pytest.mark.only_on("cpu"), pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="sanitized")]

CHILD = """
import resource, threading
import numpy as np
import plait

def main():
    graph = plait.Graph()
    x = graph.input("x", "float32", [2])
    try:
{code}
    except plait.Error as error:
        print(error)
    else:
        print("accepted")
    assert plait.compile([-plait.Graph().full([], 2)], threads=1).run()[0].item() == -2
    print("usable")

pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + ({megabytes} << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (100, 100))
threading.stack_size(256 << 10)
threading.Thread(target=main).start()
"""
TOO_MUCH = "too much work for"
TOO_DEEP = "nested more than 32 deep"
HUGE = 2**40


def outcome(code, megabytes=256):
    """The error of `code`, or "accepted", on a small stack and with that much memory to spare."""
    code = textwrap.indent(textwrap.dedent(code), " " * 8)
    printed = run_python("-c", CHILD.format(code=code, megabytes=megabytes))
    assert printed.endswith("\nusable\n"), printed
    return printed.removesuffix("\nusable\n")


def nested(kind, depth):
    return f"""
        def nested(y, depth):
            if depth == 0:
                return y * y
            inner = lambda y: nested(y, depth - 1)
            return {kind}
        y = nested(x, {depth})
    """


BODIES = [
    "plait.if_else(y[0] > 0, lambda: [inner(y)], lambda: [y])[0]",
    "plait.for_loop(1, [y], lambda index, state: [inner(state[0])])[0]",
    "plait.custom_gradient(y, [y], lambda inputs, result, gradient: [inner(gradient)])",
]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ('graph.input("y", "float32", [1] * 17)', "rank 17 is above the limit of 16"),
        ("x.reshape([2] + [1] * 15).expand_dims(0)", "rank 17 is above the limit of 16"),
        ("x.broadcast_to([2**56, 2])", r"more than 2\^56 elements"),
        ("x.broadcast_to([0, 2**40, 2**40, 2])", r"more than 2\^56 elements"),
        ("plait.tile(x, [2**62])", r"more than 2\^56 elements"),
        ('x.pad("zero", [2**63 - 1], [2**63 - 1])', r"more than 2\^56 elements"),
        (
            f"plait.compile([plait.tile(x, [{HUGE}])], threads=1).run(dict(x=np.ones(2, 'f4')))",
            "out of memory",
        ),
        (f"plait.compile([plait.top_k(x, graph.iota([{HUGE}], 0).sum()).values])", TOO_MUCH),
        *((nested(body, 33), TOO_DEEP) for body in BODIES),
    ],
)
def test_builders(code, message):
    assert re.search(message, outcome(code))


def test_the_number_of_nodes():
    assert "at most 4000000 nodes" in outcome("while True: x = -x", megabytes=2500)


@pytest.mark.parametrize("body", BODIES)
def test_the_deepest_nesting_works(body, tmp_path):
    rest = f"""
        plait.compile([y], threads=1).save({str(tmp_path / "model.plait")!r})
        (y,) = plait.load({str(tmp_path / "model.plait")!r}, threads=1).run(dict(x=np.float32([2, 3])))
        assert y.numpy().tolist() in ([4, 9], [2, 3])
    """
    assert outcome(nested(body, 32) + rest) == "accepted"


def safetensors_with(header):
    return struct.pack("<Q", len(header)) + header.encode()


def npy_with(shape):
    header = f"{{'descr': '<f4', 'fortran_order': True, 'shape': {shape}}}"
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode()


def array_with(shape):
    return safetensors_with(json.dumps({"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}))


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        ("load_npy", lambda: npy_with((1,) * 17), "rank 17"),
        ("load_npy", lambda: npy_with((2**32, 2**32)), r"more than 2\^56"),
        ("load_npy", lambda: npy_with((HUGE,)), "truncated"),
        ("load_npy", lambda: npy_with((HUGE, 0)), "accepted"),
        ("load_safetensors", lambda: array_with([0] * 17), "rank 17"),
        ("load_safetensors", lambda: array_with([2**32, 2**32]), r"more than 2\^56"),
        ("load_safetensors", lambda: array_with([HUGE]), "the file gives it 0"),
        ("load_safetensors", lambda: struct.pack("<Q", 10**8 + 1) + b"{}", "not a safetensors"),
        ("load_safetensors", lambda: safetensors_with('{"x":' + "[" * 10**7), "nested more than 256 deep"),
        (
            "load_safetensors",
            lambda: safetensors_with('{"__metadata__":{"\\"":"' + "[" * 999 + '"}}'),
            "accepted",
        ),
    ],
)
def test_files_of_arrays(reader, content, message, tmp_path):
    (tmp_path / "file").write_bytes(content())
    assert re.search(message, outcome(f"plait.{reader}({str(tmp_path / 'file')!r})"))


def load_edited(tmp_path, build, edit, megabytes=256):
    x = plait.Graph().input("x", "float32", [2])
    plait.compile([build(x)]).save(tmp_path / "model.plait")
    editor = Editor(tmp_path / "model.plait")
    edit(editor)
    editor.write()
    return outcome(f"plait.load({str(editor.path)!r}, threads=1)", megabytes)


@pytest.mark.parametrize(("shape", "message"), [([1] * 17, "rank 17"), ([2**32] * 2, "more than 2^56")])
def test_a_stored_shape(shape, message, tmp_path):
    assert message in load_edited(tmp_path, plait.exp, lambda file: file.node("input").update(shape=shape))


def test_stored_bodies_that_nest(tmp_path):
    def edit(file):
        node = file.node("if")
        node["operands"].append(node["operands"][0])
        for body in node["bodies"]:
            body["nodes"].insert(1, {"operation": "input", "site": "", "dtype": "bool", "shape": []})
            body.update(nodes=body["nodes"][:2], results=[[0, 0]])
        plain = node["bodies"][1]
        for _ in range(32):
            inner = {**node, "operands": [[1, 0], [0, 0], [1, 0]]}
            node["bodies"] = [{"nodes": [*plain["nodes"], inner], "results": [[2, 0]]}, plain]

    def build(x):
        return plait.if_else(x[0] > 0, lambda: [x], lambda: [x])[0]

    assert TOO_DEEP in load_edited(tmp_path, build, edit)


def test_variables_that_share_one_stored_array(tmp_path):
    def edit(file):
        file.graph["nodes"] += [{**file.node("variable"), "name": str(i)} for i in range(4000)]

    def build(x):
        return x.graph.variable("v", np.zeros(2**17, np.float32))

    assert TOO_MUCH in load_edited(tmp_path, build, edit, 1024)


def test_a_huge_constant_expression_is_left_to_the_run(tmp_path):
    def build(x):
        return x + plait.sin(x.graph.iota([300], 0, "float32") * x.graph.constant(np.float32([3]))).sum()

    def edit(file):
        file.node("iota")["attributes"]["shape"] = [HUGE]

    assert load_edited(tmp_path, build, edit) == "accepted"


def import_and_compile(model, tmp_path, megabytes=256):
    path = tmp_path / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return outcome(f"plait.compile(plait.onnx.load({str(path)!r}).outputs, threads=1)", megabytes)


def doubling_functions(leaf, name="a"):
    """F30 calls F29 twice, and so on."""
    head = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    text = f"g (float[2] x) => (y) {{ y = local.F30(x) }} {head} F0 (x) => (y) {{ y = {leaf} }}"
    for i in range(30):
        text += f"{head} F{i + 1} (x) => (y) {{ {name} = local.F{i}(x) y = local.F{i}({name}) }}"
    return parse(text)


def nested_loops(depth, innermost, trips):
    body = innermost
    for level in range(depth):
        graph = f"g (i{level}, c{level}, s{level}) => (c{level}, t{level}) {{ {body} }}"
        body = f"t{level + 1} = Loop<body = {graph}>(trips, yes, s{level + 1})"
    return parse(f"g (float[1] s{depth}) => (t{depth}) {{ {body} }}", trips=np.int64(trips), yes=True)


def nested_messages(depth):
    """Far deeper than the protobuf library would write."""

    def field(tag, payload):
        size, length = len(payload), b""
        while size > 127:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        return bytes([tag << 3 | 2]) + length + bytes([size]) + payload

    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return field(7, graph)


def test_nested_messages(tmp_path):
    (tmp_path / "model.onnx").write_bytes(nested_messages(5000))
    assert TOO_DEEP in outcome(f"plait.onnx.load({str(tmp_path / 'model.onnx')!r})")


FOLDED = "all = Range(zero, huge, one) n = ReduceMax(all) y = Reshape(x, n)"
NUMBERS = {"zero": np.int64(0), "one": np.int64(1), "huge": np.int64(2**26)}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: parse(f"g (float[{','.join('1' * 17)}] x) => (y) {{ y = Relu(x) }}"), "rank 17"),
        (lambda: parse(f"g (float[{2**32},{2**32}] x) => (y) {{ y = Relu(x) }}"), "more than 2^56"),
        (lambda: parse("g () => (y) { y = ConstantOfShape(s) }", s=np.int64([2**32] * 2)), "more than 2^56"),
        (lambda: parse("g () => (y) { y = ConstantOfShape(s) }", s=np.int64([HUGE])), "accepted"),
        (lambda: parse(f"g (float[n] x) => (y) {{ {FOLDED} }}", **NUMBERS), TOO_MUCH),
        (lambda: doubling_functions("Identity(x)"), TOO_MUCH),
        (lambda: doubling_functions("Relu(x)"), TOO_MUCH),
        (lambda: doubling_functions("Relu(x)", name="a" * 5000), TOO_MUCH),
        (lambda: doubling_functions(f"Sum({', '.join('x' * 5000)})"), TOO_MUCH),
        (lambda: nested_loops(8, "m = ReduceMax(s0) t0 = Concat<axis = 0>(s0, m)", trips=8), TOO_MUCH),
        (lambda: nested_loops(1, "t0 = Concat<axis = 0>(s0, s1)", trips=5000), "accepted"),
    ],
)
def test_models(model, message, tmp_path):
    assert message in import_and_compile(model(), tmp_path, megabytes=2048)


def test_tensors_that_share_unaligned_external_data(tmp_path):
    model = parse("g (float[2] x) => (y) { y = Relu(x) }")
    (tmp_path / "data").write_bytes(bytes(2**20 + 1))
    for i in range(4000):
        tensor = model.graph.initializer.add(name=str(i), data_type=1, dims=[2**18], data_location=1)
        tensor.external_data.add(key="location", value="./" * i + "data" if i < 20 else "data")
        tensor.external_data.add(key="offset", value="1")
    assert TOO_MUCH in import_and_compile(model, tmp_path, megabytes=1024)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../secret", "outside"),
        ("../absent/secret", "outside"),
        ("{root}/secret", "outside"),
        ("link", "outside"),
        ("linked_folder/secret", "outside"),
        ("circle", "cannot read"),
        ("pipe", "not a regular file"),
        ("", "not a regular file"),
        ("link\0x", "is no path"),
    ],
)
def test_external_data_paths(location, message, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "secret").write_bytes(bytes(4))
    os.mkfifo(folder / "pipe")
    for name, target in {"link": "../secret", "linked_folder": "..", "circle": "circle"}.items():
        os.symlink(target, folder / name)
    model = parse("g () => (y) { y = Relu(w) }")
    tensor = model.graph.initializer.add(name="w", data_type=1, data_location=1)
    tensor.external_data.add(key="location", value=location.format(root=tmp_path))
    assert message in import_and_compile(model, folder)


# Anything quadratic in these would run into the cap on processor time.
LENGTH = 100_000


def test_a_long_chain(tmp_path):
    code = f"""
        y = x
        for i in range({LENGTH} // 4):
            y = plait.maximum((-y).reshape([1, 2]).flatten(), -abs(x)) if i % 2 else -plait.sin(-y.identity())
        built = plait.compile([y, *plait.gradients(y.sum(), [x])], threads=1)
        built.save({str(tmp_path / "model.plait")!r})
        feeds = dict(x=np.float32([0.5, 1]))
        results = plait.load({str(tmp_path / "model.plait")!r}, threads=1).run(feeds)
        assert [a.numpy().tolist() for a in results] == [a.numpy().tolist() for a in built.run(feeds)]
        expected = feeds["x"].astype("f8")
        for i in range({LENGTH} // 4):
            expected = -expected if i % 2 else np.sin(expected)
        np.testing.assert_allclose(results[0].numpy(), expected, rtol=1e-3)
    """
    assert outcome(code, megabytes=2048) == "accepted"


@pytest.mark.parametrize(
    "link",
    [
        "y = plait.assign(y, y + 1)",
        "y = w.identity([plait.assign(w, y + 1)])",
        "y = y + w.identity([y]) if i else plait.assign(w, w + 1)",
        "y = y.identity([plait.assign(y[i % 2], y[i % 2] + 2)])",
    ],
)
def test_a_long_chain_of_writes(link):
    code = f"""
        y = w = graph.variable("w", np.float32([0, 0]))
        for i in range({LENGTH} // 4):
            {link}
        assert plait.compile([y], threads=1).run()[0].numpy().tolist() == [{LENGTH} // 4] * 2
    """
    assert outcome(code, megabytes=1024) == "accepted"


def test_the_tables_of_a_huge_convolution_count_as_memory():
    code = """
        plait.Device().set_memory_limit(16 << 20)
        images = graph.input("images", "float32", [1, 4096, 4096, 16])
        weight = graph.input("weight", "float32", [16, 16, 2, 2])
        plait.compile([plait.convolution(images, weight, layout="nhwc")])
    """
    assert "of a limit of 16777216" in outcome(code, megabytes=1024)


def test_a_long_chain_from_onnx(tmp_path):
    model = parse(f"g (float[2] v0) => (v{LENGTH}) {{ v1 = Neg(v0) }}", one=np.float32(1))
    model.graph.node.extend(
        helper.make_node("Add", [f"v{i}", "one"], [f"v{i + 1}"]) for i in range(1, LENGTH)
    )
    onnx.save(model, tmp_path / "model.onnx")
    code = f"""
        model = plait.onnx.load({str(tmp_path / "model.onnx")!r})
        (y,) = plait.compile(model.outputs, threads=1).run(dict(v0=np.float32([-1, 0])))
        assert y.numpy().tolist() == [{LENGTH}, {LENGTH - 1}]
    """
    assert outcome(code, megabytes=1024) == "accepted"
