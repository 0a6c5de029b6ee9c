"""A small model for every operator that the importer knows."""

import json
import re

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Hardmax Identity IsInf IsNaN LeakyRelu Log LogSoftmax Mish Neg Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu Shape Size
    Flatten Transpose Squeeze ArgMax ArgMin NonZero LpNormalization MeanVarianceNormalization
    GlobalAveragePool GlobalLpPool GlobalMaxPool Det OptionalGetElement OptionalHasElement"""
BINARY = """Add Sub Mul Div Pow PRelu Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Sum CastLike
    MatMul"""
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
WINDOW = "<kernel_shape=[2,3], strides=[1,2], dilations=[1,1], pads=[1,0,0,1]"
CHANNELS = "f:3; f:3"
QUANTISED = "f=0.5; u=3"

# "operator<attributes>(inputs) outputs @opset". An input has a shape, "f:2,3", a value, "l=[1,2]", or is "-".
TYPES = {"f": "float32", "l": "int64", "i": "int32", "u": "uint8", "c": "int8", "b": "bool"}
NODES = [
    *(f"{name}(f:2,1,3,3)" for name in UNARY.split()),
    *(f"{name}(f:2,3,3; f:3)" for name in BINARY.split()),
    *(f"{name}(b:2,3; b:3)" for name in ("And", "Or", "Xor")),
    *(f"{name}(i:2,3; i:3)" for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod", "Div", "Pow")),
    *(f"Reduce{name}(f:2,3,4; l=[1,-1])" for name in REDUCTIONS.split()),
    *(f"{name}Window(l=6)" for name in ("Blackman", "Hamming", "Hann")),
    *(f"{name}{WINDOW}>(f:1,2,4,5)" for name in ("AveragePool", "LpPool", "MaxPool")),
    *(f"{name}<kernel_shape=[2]>(f:1,2,4)" for name in ("AveragePool", "MaxPool")),
    *(f"{name}<kernel_shape=[2,1,2]>(f:1,2,3,2,4)" for name in ("AveragePool", "MaxPool")),
    *(f'Pad<mode="{mode}">(f:3,4; l=[1,0,2,-1])' for mode in ("constant", "reflect", "edge", "wrap")),
    *(
        f'Resize<mode="{mode}", coordinate_transformation_mode="{mapping}">(f:1,2,3,4; -; f=[1,1,2,0.5])'
        for mode, mapping in [("nearest", "asymmetric"), ("linear", "align_corners"), ("cubic", "half_pixel")]
    ),
    *(
        f'{name}<direction="{way}", hidden_size=2>(f:3,2,4; f:{n},{2 * gates},4; f:{n},{2 * gates},2; '
        f"f:{n},{4 * gates}; i=[3,2]; f:{n},2,2) 2"
        for name, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]
        for way, n in [("reverse", 1), ("bidirectional", 2)]
    ),
    'LSTM<activations=["Sigmoid","Relu","Tanh"]>(f:3,2,4; f:1,8,4; f:1,8,2; -; -; -; f:1,2,2; f:1,6) 3',
    "Not(b:3)",
    "BitwiseNot(i:3)",
    'BitShift<direction="LEFT">(u:3; u:3)',
    "Clip(f:4; f=0; f=1)",
    "Where(b:2,1; f:2,3; f:3)",
    "Cast<to=6>(f:3)",
    "BitCast<to=6>(f:3)",
    "Dropout(f:2,3; f=0.5; b=0) 2",
    "Softmax(f:2,3,4) @11",
    "Constant<value_ints=[1,2]>()",
    "Constant<value=float[2] {1,2}>()",
    "ConstantOfShape<value=int32[1] {3}>(l=[2,3])",
    "EyeLike<dtype=1>(f:3,4)",
    "OneHot(l:2,2; l=3; f=[0,1])",
    "Range(l=1; l=7; l=2)",
    "Range(f=1; f=3; f=0.5)",
    "Shape<start=1, end=2>(f:2,3,4)",
    "CenterCropPad<axes=[0,1]>(f:3,4; l=[5,2])",
    "Concat<axis=1>(f:2,3; f:2,1; f:2,4)",
    'DepthToSpace<blocksize=2, mode="CRD">(f:1,8,2,3)',
    "SpaceToDepth<blocksize=2>(f:1,2,4,6)",
    "Expand(f:3,1; l=[2,1,4])",
    "Pad(f:3,4; l=[1,2]; f=1; l=[-1])",
    "Pad<pads=[1,0,0,2]>(f:3,4) @10",
    "Reshape(f:2,3,4; l=[0,-1,2])",
    "ReverseSequence(f:3,2; l=[3,1])",
    "Slice(f:4,5; l=[1,4]; l=[3,0]; l=[0,1]; l=[1,-2])",
    "Slice<starts=[1], ends=[3], axes=[1]>(f:4,5) @9",
    "Split(f:5,2; l=[2,3]) 2",
    "Split<num_outputs=3>(f:7) 3",
    "Squeeze(f:2,1,3; l=[1])",
    "Unsqueeze(f:2,3; l=[0,-1])",
    "Tile(f:2,3; l=[2,2])",
    "Transpose<perm=[1,2,0]>(f:2,3,4)",
    "Trilu(f:3,4; l=1)",
    "Gather(f:3,4; l:2,2)",
    "GatherElements(f:3,4; l:2,3)",
    "GatherND(f:2,3,4; l:2,2)",
    "Scatter(f:3,4; l:2,3; f:2,3) @10",
    'ScatterElements<reduction="add">(f:3,4; l:2,3; f:2,3)',
    'ScatterND<reduction="max">(f:3,4; l:2,1; f:2,4)',
    'TensorScatter<mode="circular">(f:2,5,3; f:2,2,3; l=[1,4])',
    'TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_gram_length=2, max_skip_count=1, '
    "ngram_counts=[0,2], ngram_indexes=[0,1,2], pool_int64s=[0,1,1,0], weights=[1.0,2.0,3.0]>(l:2,5)",
    "TopK(f:3,5; l=[2]) 2",
    "ReduceMax<axes=[0]>(f:2,3) @11",
    "CumSum(f:3,4; l=1)",
    "CumProd(f:3,4; l=0)",
    "Attention<is_causal=1, scale=0.5>(f:1,4,3,8; f:1,2,5,8; f:1,2,5,4; b:3,5)",
    "Attention<q_num_heads=2, kv_num_heads=1>(f:1,3,8; f:1,2,4; f:1,2,4; f:3,5; f:1,1,3,4; f:1,1,3,4) 4",
    "Attention(f:2,1,3,4; f:2,1,5,4; f:2,1,5,4; -; -; -; l=[3,5])",
    "LinearAttention<q_num_heads=2, kv_num_heads=2>"
    "(f:1,3,4; f:1,3,4; f:1,3,6; f:1,2,2,3; f:1,3,4; f:1,3,2) 2",
    "RotaryEmbedding(f:1,2,3,4; f:5,2; f:5,2; l:1,3)",
    'Einsum<equation="...ij,jk->...ki">(f:2,3,4; f:4,5)',
    'Einsum<equation="ii">(f:3,3)',
    "Gemm<transB=1>(f:2,3; f:4,3; f:4)",
    f"MaxPool{WINDOW}, storage_order=1>(f:1,2,4,5) 2",
    f"Conv{WINDOW}, group=2>(f:1,4,4,5; f:6,2,2,3; f:6)",
    'Conv<auto_pad="SAME_UPPER">(f:1,16,8,8; f:16,16,3,3)',
    'Conv<auto_pad="SAME_LOWER", group=3>(f:2,3,7; f:3,1,4)',
    f"ConvTranspose{WINDOW}, output_padding=[0,1]>(f:1,2,4,5; f:2,3,2,3; f:3)",
    "ConvTranspose<strides=[2], output_shape=[8]>(f:1,2,4; f:2,1,3)",
    'CausalConvWithState<activation="silu">(f:1,2,4; f:2,1,3; f:2; f:1,2,2) 2',
    "Col2Im<strides=[1,1], dilations=[1,1], pads=[0,0,0,0]>(f:1,4,6; l=[3,4]; l=[2,2])",
    "DeformConv<strides=[1,1], pads=[0,0,0,0]>(f:1,1,3,3; f:5,1,2,2; f:1,8,2,2; f:5; f:1,4,2,2)",
    "MaxUnpool<kernel_shape=[2,2], strides=[2,2], pads=[0,0,0,0]>(f:1,1,2,2; l:1,1,2,2; l=[1,1,5,5])",
    "AffineGrid(f:1,2,3; l=[1,1,3,4])",
    'GridSample<mode="cubic", padding_mode="reflection">(f:1,3,4,5; f:1,3,3,2)',
    'GridSample<mode="nearest", padding_mode="border">(f:1,2,2,4,5; f:1,1,2,2,3)',
    'Resize<axes=[1,0], antialias=1, mode="linear", keep_aspect_ratio_policy="not_larger">'
    "(f:6,7; -; -; l=[3,4])",
    'Resize<coordinate_transformation_mode="tf_crop_and_resize">(f:3,4; f=[0,0.2,1,0.8]; -; l=[2,5])',
    "Resize(f:3,4; f=[2,0.5]) @10",
    "Upsample(f:3,4; f=[2,2]) @9",
    "RoiAlign<sampling_ratio=2>(f:2,3,5,5; f:2,4; l:2)",
    "DFT(f:2,6,2; l=5; l=1)",
    "DFT<onesided=1>(f:2,8,1) @17",
    "STFT(f:1,12,1; l=2; f:4; l=4)",
    "MelWeightMatrix(l=3; l=16; l=8000; f=0; f=4000)",
    f"BatchNormalization(f:2,3,4; {CHANNELS}; f=[0,1,2]; f=[1,2,3])",
    f"BatchNormalization<training_mode=1>(f:2,3,4; {CHANNELS}; {CHANNELS}) 3",
    "GroupNormalization<num_groups=2>(f:2,4,3; f:4; f:4)",
    "GroupNormalization<num_groups=2>(f:2,4,3; f:2; f:2) @18",
    f"InstanceNormalization(f:2,3,4; {CHANNELS})",
    f"LayerNormalization(f:2,3; {CHANNELS}) 3",
    "RMSNormalization(f:2,3; f:3)",
    "LRN<size=3>(f:1,4,2,2)",
    "NegativeLogLikelihoodLoss<ignore_index=1>(f:2,3; l:2; f:3)",
    'SoftmaxCrossEntropyLoss<reduction="sum">(f:2,3,4; l:2,4) 2',
    "ConvInteger(u:1,2,4,4; u:3,2,2,2; u=1; u=2)",
    "DequantizeLinear(c:2,3; f:3; c:3)",
    "DequantizeLinear<block_size=2>(u:3,4; f:3,2; u:3,2)",
    "DynamicQuantizeLinear(f:2,3) 3",
    "MatMulInteger(u:2,3; c=[[1,2],[3,4],[5,6]]; u=1; c=0)",
    f"QLinearConv(u:1,2,4,4; {QUANTISED}; u:3,2,2,2; {QUANTISED}; {QUANTISED}; i:3)",
    f"QLinearMatMul(u:2,3; {QUANTISED}; u:3,4; {QUANTISED}; {QUANTISED})",
    "QuantizeLinear(f:2,3; f:3; u:3)",
    "QuantizeLinear<output_dtype=22, block_size=2>(f:3,4; f:3,2)",
    "com.microsoft.MatMulNBits<K=32, N=3, bits=4, block_size=16>(f:2,32; u:3,2,8; f:6; u:3; -; f:3)",
    "Compress<axis=0>(f:3,2; b:3)",
    "NonMaxSuppression(f:1,5,4; f:1,2,5; l=[3]; f=[0.5]; f=[0])",
    "Unique(f:7) 4",
    "Unique<axis=0, sorted=0>(l:4,2) 4",
    "ai.onnx.preview.training.Adagrad(f=0.1; l=1; f:3; f:3; f:3) 2",
    "ai.onnx.preview.training.Adam(f=0.1; l=1; f:3; f:3; f:3; f:3) 3",
    'ai.onnx.preview.training.Momentum<alpha=0.9, beta=1.0, mode="nesterov">(f=0.1; l=1; f:3; f:3; f:3) 2',
    "ai.onnx.preview.FlexAttention<score_mod=g (s) => (t) {t = Tanh(s)}>(f:1,2,3,4; f:1,2,5,4; f:1,2,5,4)",
    "If<then_branch=g () => (t) {t = Neg(x1)}, else_branch=g () => (t) {t = Abs(x1)}>(b:)",
    "If<then_branch=g () => (t) {t = Concat<axis=0>(x1, x1)}, else_branch=g () => (t) {t = Abs(x1)}>(b=1)",
    "Loop<body=g (i, c, s) => (c, t, s) {t = Mul(s, x2)}>(l=3; b=1; f:2,3) 2",
    "Loop<body=g (i, c, s) => (d, t) {t = Concat<axis=0>(s, x2) d = Less(i, x0)}>(l=3; b=1; f:2,3)",
    "Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[1], "
    "body=g (s, x) => (t, t) {t = Add(s, x)}>(f:2; f:2,3) 2",
    "Scan<num_scan_inputs=1, body=g (s, x) => (t, t) {t = Add(s, x)}>(-; f:1,2; f:1,3,2) 2 @8",
]

GRAPHS = [
    """g (float[n, 4] x) => (y) { a = local.Twice<slope = 0.5>(x)  y = local.Twice<slope = 2.0>(a) }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Twice<slope>(x) => (y) {
        a = local.Once<slope: float = @slope>(x)  y = local.Once<slope: float = @slope>(a) }
    <domain: "local", opset_import: ["": 21]>
    Once<slope>(x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }""",
    """g (float[n, m, 4] x) => (y) <int64[1] first = {0}, int64[1] rest = {-1}, int64[2] ones = {1, 1}> {
        shape = Shape(x)  n = Gather(shape, first)  wanted = Concat<axis = 0>(n, rest)
        is_open = Equal(wanted, rest)  target = Where(is_open, ones, wanted)  twice = Add(target, ones)
        flat = Reshape(x, wanted)  y = Tile(flat, twice) }""",
    """g (float[n, 3, 8] x, float[8, 8] w) => (y) {
        q = MatMul(x, w)  k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(q, k)  p = Softmax(s)
        a = MatMul(p, x)  mean = ReduceMean(a)  d = Sub(a, mean)  e = Erf(d)  y = Mul(d, e) }""",
]
IMPORTS = '<ir_version: 10, opset_import: ["": {}, "local": 1]> '


def with_defaults(node, opset):
    """Spells out the attributes, so that there is something to mutate."""
    if onnx.defs.has(node.op_type, opset, node.domain):
        given = {attribute.name for attribute in node.attribute}
        for name, known in onnx.defs.get_schema(node.op_type, opset, node.domain).attributes.items():
            if name not in given and known.default_value.name and name != "activations":
                node.attribute.append(known.default_value)


def model_of(text, is_open):
    """With `is_open`, the first input has named lengths and the last value is fed."""
    head, operands, count, opset = re.fullmatch(r"(.*)\((.*)\) ?(\d?) ?@?(\d*)", text).groups()
    operands = operands.split("; ") if operands else []
    names = ", ".join('""' if operand == "-" else f"x{i}" for i, operand in enumerate(operands))
    outputs = ", ".join(f"y{i}" for i in range(int(count or 1)))
    opset = int(opset or onnx.defs.onnx_opset_version())
    model = onnx.parser.parse_model(
        IMPORTS.format(opset) + f"g () => ({outputs}) {{ {outputs} = {head}({names}) }}"
    )
    with_defaults(model.graph.node[0], opset)
    for i, operand in enumerate(operands + ["f:2,3"] * head.startswith("If")):
        if operand == "-":
            continue
        dtype = helper.np_dtype_to_tensor_dtype(np.dtype(TYPES[operand[0]]))
        if operand[1] == ":":
            shape = [int(length) for length in re.findall(r"\d+", operand)]
            if is_open and i == 0:
                shape = ["n" if length == 3 else length for length in shape]
            model.graph.input.append(helper.make_tensor_value_info(f"x{i}", dtype, shape))
            continue
        value = np.array(json.loads(operand[2:]), TYPES[operand[0]])
        if is_open and i == len(operands) - 1:
            model.graph.input.append(helper.make_tensor_value_info(f"x{i}", dtype, value.shape))
        elif len(text) % 2:  # Raw bytes lie wherever they fall in the file, aligned or not.
            model.graph.initializer.append(
                numpy_helper.from_array(value.astype(helper.tensor_dtype_to_np_dtype(dtype)), f"x{i}")
            )
        else:
            model.graph.initializer.append(helper.make_tensor(f"x{i}", dtype, value.shape, value.ravel()))
    return model


def stored_weights():
    """Raw, of four bits, and in the file that the fuzzer keeps beside each model."""
    text = (
        "g (float[2, 4] x) => (y) { w = DequantizeLinear(levels, scale)  p = MatMul(x, w)  y = Add(p, bias) }"
    )
    model = onnx.parser.parse_model(IMPORTS.format(21) + text)
    bias = onnx.TensorProto(name="bias", data_type=onnx.TensorProto.FLOAT, dims=[3], data_location=1)
    for key, value in {"location": "weights.bin", "offset": "6", "length": "12"}.items():
        bias.external_data.add(key=key, value=value)
    levels = helper.make_tensor(
        "levels", onnx.TensorProto.INT4, [4, 3], b"\x12\x34\x56\x78\x9a\xbc", raw=True
    )
    model.graph.initializer.extend([levels, numpy_helper.from_array(np.float32(0.5), "scale"), bias])
    return model


def models():
    yield from (model_of(text, is_open) for text in NODES for is_open in (False, True))
    yield from (onnx.parser.parse_model(IMPORTS.format(21) + text) for text in GRAPHS)
    yield stored_weights()
