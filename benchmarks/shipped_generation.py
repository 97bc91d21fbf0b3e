"""Times SmolLM2 at 4 bits: the folder from `warptune optimize`, beside GenAI and llama.cpp.

All three have blocks of 32 weights, round their activations to 8 bits, and read the same tokens.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec

import numpy as np
from model_cases import SMOLLM, language_model
from shipped import opening, optimized, relative_error

from warptune.internal.host import host_cpu
from warptune_workers.timing import wait_for_spinning_threads

CASE = "smollm2-int4"
PROMPTS, DECODED, CONTEXT = (128, 1500), 32, 2048
_ROUNDS = {128: 5, 1500: 2}
_TOLERANCE = 0.2  # of the logits, since each runtime rounds in its own way

_OPEN_AND_RUN = f"""
import sys, time, onnxruntime_genai as genai
start = time.perf_counter()
model = genai.Model(sys.argv[1])
print(time.perf_counter() - start)
parameters = genai.GeneratorParams(model)
parameters.set_search_options(max_length={CONTEXT})
genai.Generator(model, parameters).append_tokens(list(range(3, 3 + {PROMPTS[0]})))
"""
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
}


def genai_folder(folder, random_weights):
    """From GenAI's own builder."""
    if random_weights:
        raise SystemExit(f"{CASE} needs the checkpoint: GenAI's builder also reads its tokenizer")
    if not folder.exists():
        with tempfile.TemporaryDirectory() as cache:
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", SMOLLM]
            options = ["-p", "int4", "-e", "cpu", "-c", cache, "--extra_options", "hf_token=false"]
            subprocess.run([*builder, "-o", folder, *options], stdout=sys.stderr, check=True)
    return folder


def gguf_file(path):
    """With every matrix in Q4_0, the tied embeddings too, as GenAI's builder has them."""
    import gguf

    if path.exists():
        return path
    model = language_model(SMOLLM, random_weights=False)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, parameter in model.named_parameters():
        array, kind = parameter.detach().numpy(), gguf.GGMLQuantizationType.F32
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 2:
            kind = gguf.GGMLQuantizationType.Q4_0
        for theirs, own in _GGUF_NAMES.items():
            name = name.replace(theirs, own)
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class GenAi:
    """`start` begins a sequence, and `read` appends tokens to it and gives the next logits."""

    def __init__(self, folder):
        import onnxruntime_genai as genai

        self._genai, config = genai, genai.Config(str(folder))
        options = {"session_options": {"intra_op_num_threads": host_cpu().threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self._model = genai.Model(config)

    def start(self):
        parameters = self._genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=CONTEXT)
        self._generator = self._genai.Generator(self._model, parameters)

    def read(self, tokens):
        self._generator.append_tokens(tokens)
        return self._generator.get_logits().reshape(-1)


class LlamaCpp:
    def __init__(self, path, flash_attn):
        import llama_cpp

        threads = dict.fromkeys(("n_threads", "n_threads_batch"), host_cpu().threads)
        self._model = llama_cpp.Llama(
            str(path), n_ctx=CONTEXT, flash_attn=flash_attn, verbose=False, **threads
        )
        self._logits, self.start = llama_cpp.llama_get_logits_ith, self._model.reset

    def read(self, tokens):
        self._model.eval(tokens)
        return np.ctypeslib.as_array(self._logits(self._model.ctx, -1), (self._model.n_vocab(),))


def reply(runtime, tokens):
    """The prompt's logits, its milliseconds, and the median milliseconds of a token after it."""
    runtime.start()
    wait_for_spinning_threads()
    moments = [time.perf_counter()]
    logits = runtime.read(tokens[:-DECODED]).copy()
    moments.append(time.perf_counter())
    for token in tokens[-DECODED:]:
        runtime.read([token])
        moments.append(time.perf_counter())
    times = 1000 * np.diff(moments)
    return logits - logits.mean(), times[0], statistics.median(times[1:])


def run_generation(arguments, folder):
    """Each case's milliseconds by runtime, and what opening the two folders takes."""
    stock = genai_folder(folder / CASE, arguments.random_weights)
    fast = optimized(stock, folder / f"{CASE}-optimized", arguments)
    runtimes = {"GenAI": GenAi(stock), "warptune": GenAi(fast)}
    if find_spec("llama_cpp"):
        path = gguf_file(folder / f"{CASE}.gguf")
        runtimes |= {
            "llama.cpp": LlamaCpp(path, False),
            "llama.cpp, flash attention": LlamaCpp(path, True),
        }
    rows = {}
    for length in PROMPTS:
        tokens = np.resize(np.arange(1000, 1050), length + DECODED).tolist()  # easy to predict
        rounds = [
            {name: reply(each, tokens) for name, each in runtimes.items()}
            for _ in range(_ROUNDS[length])
        ]
        for name, (logits, _, _) in rounds[0].items():
            if not (error := relative_error(logits, rounds[0]["GenAI"][0])) <= _TOLERANCE:
                raise ArithmeticError(f"the logits of {name} are off by {error:.2f}")
        for i, case in enumerate((f"a prompt of {length} tokens", f"a token after {length}"), 1):
            rows[case] = {name: min(each[name][i] for each in rounds) for name in runtimes}
    return rows, {"GenAI": opening(_OPEN_AND_RUN, stock), "warptune": opening(_OPEN_AND_RUN, fast)}


def compare_generation(arguments, folder):
    rows, opened = run_generation(arguments, folder)
    if arguments.json:
        print(json.dumps({"case": CASE, "ms": rows, "s_and_mib": opened}), flush=True)
        return
    peers, ratios = [name for name in next(iter(rows.values())) if name != "warptune"], []
    print(f"\n| {CASE}, in ms | {' | '.join(peers)} | warptune | over the fastest peer |")
    print(f"{'|---' * (len(peers) + 3)}|")
    for case, times in rows.items():
        ratios.append(min(map(times.get, peers)) / times["warptune"])
        cells = " | ".join(f"{times[name]:.4g}" for name in (*peers, "warptune"))
        print(f"| {case} | {cells} | {ratios[-1]:.2f} |")
    print(f"\ngeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    for name, (seconds, mib) in opened.items():
        print(f"{name} opens in {seconds:.2f} s, and peaks at {mib:.0f} MiB")
