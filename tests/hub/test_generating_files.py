"""Files that generate text, in LiteRT, LiteRT-LM and onnxruntime-genai."""

import json
import os

import jinja2
import litert_lm
import numpy as np
import onnxruntime_genai as genai
import pytest
from checks import run_python
from decoders import (
    FAMILIES,
    GROUPED,
    SIZES,
    TEXT,
    divergence,
    in_genai,
    in_litert,
    logits_of,
    pieces,
    random_ids,
    task_of,
    with_lively_weights,
)
from keras_hub import models

import keras_qdq as qdq
from keras_qdq._export.generation import attention_form, program
from keras_qdq.layers._hook import UNROUNDED, using_hook

GENAI = "onnxruntime-genai"
FILES = {"m.tflite": None, "m.litertlm": None, "folder": GENAI}
PROMPTS = ["The dog sleeps", "Caf\u00e9 in 2024,\n  \u96ea!", TEXT[0] + " " + TEXT[1]]


def export(q, path, **options):
    return qdq.export(q, path, format=FILES[path.name], **{"context_length": 48} | options)


def engine_for(path):
    return litert_lm.Engine(str(path), cache_dir=":nocache", enable_benchmark=True)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("scheme", ["weights-int8", "dynamic-int8", "dynamic-int4-g32"])
def test_the_distributions_match_as_closely_as_rounding_allows(family, scheme, tmp_path):
    """A tie that tips in the runtime changes the rounding of all later activations.

    At worst the two round independently, which doubles the divergence that one rounding causes.
    The last prefill is padded past the end of the cache, and the last token fills the cache.
    """
    q, ids, parts = qdq.quantize_model(task_of(family), scheme), random_ids(47), (20, 9)
    for target, name, run in (
        ("litert", "m.tflite", in_litert),
        ("onnxruntime", "folder", in_genai),
    ):
        export(q, tmp_path / name, max_error=float("inf"))
        qdq.set_target(q, target)
        expected = logits_of(q, ids)[29:]
        with using_hook(UNROUNDED):
            noise = divergence(expected, logits_of(q, ids)[29:])
        assert divergence(expected, run(tmp_path / name, ids, parts)) <= 2 * noise + 1e-8
        qdq.set_target(q, None)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_writes_the_models_text_in_both_runtimes(family, tmp_path):
    q = qdq.quantize_model(task_of(family), "weights-int8")
    for name in ("m.litertlm", "folder"):
        report = export(q, tmp_path / name, verify=PROMPTS, context_length=160)
        assert (report.samples, report.top1_agreement) == (3, 1)
        assert report.generation.log_probability_error < 1e-4
        assert report.generation.decode_tokens_per_second > 0
        heads = 2 * (32 if family == "GPT2" else 16)
        assert report.generation.cache_bytes == 2 * 2 * 160 * heads * 4
    x = q.preprocessor.generate_preprocess(PROMPTS[:1], sequence_length=64)
    start, preprocessor, q.preprocessor = int(np.sum(x["padding_mask"])), q.preprocessor, None
    ids = q.generate(x, stop_token_ids=None)["token_ids"][0, start : start + 32]
    assert report.generation.token_ids[0] == ids.tolist()
    with engine_for(tmp_path / "m.litertlm") as engine:
        assert [preprocessor.tokenizer.end_token_id] in engine.eos_token_ids


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("Qwen", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        ("Gemma", "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"),
    ],
)
def test_a_chat_has_the_format_of_the_vocabulary_and_one_start_token(family, expected, tmp_path):
    q = qdq.quantize_model(task_of(family, num_layers=1), "dynamic-int8")
    report = export(q, tmp_path / "m.litertlm", context_length=128)
    assert len(report.generation.stop_token_ids) == 2
    export(q, tmp_path / "folder")
    tokenizer = genai.Tokenizer(genai.Model(str(tmp_path / "folder")))
    messages = json.dumps([{"role": "user", "content": "Hi"}])
    assert tokenizer.apply_chat_template(messages, add_generation_prompt=True) == expected
    with engine_for(report.path) as engine, engine.create_conversation(max_output_tokens=1) as chat:
        chat.send_message("Hi")
        assert chat.get_benchmark_info().last_prefill_token_count == len(tokenizer.encode(expected))


def test_a_unigram_tokenizer_gives_the_same_ids_in_both_runtimes(tmp_path):
    task = task_of("Mistral", models.MistralTokenizer(pieces("unigram")), num_layers=1)
    q = qdq.quantize_model(task, "dynamic-int8")
    for name in ("m.litertlm", "folder"):
        assert export(q, tmp_path / name, verify=TEXT, context_length=96).samples == 3


def test_a_given_chat_template_is_used_and_checked(tmp_path):
    q = qdq.quantize_model(task_of("Llama", num_layers=1), "dynamic-int8")
    template = "{{ bos_token }}{% for m in messages %}[INST] {{ m['content'] }} [/INST]{% endfor %}"
    path = export(q, tmp_path / "m.litertlm", chat_template=template).path
    with engine_for(path) as engine, engine.create_conversation() as chat:
        assert chat.render_message_to_string("Hi") == "[INST] Hi [/INST]"
    content = path.read_bytes()
    for wrong in (
        "{% for m in messages %}",
        "{{ messages | length }}",
        template + "{{ messages | length }}",
    ):
        with pytest.raises(qdq.ExportError, match="chat_template"):
            export(q, path, chat_template=wrong, context_length=128)
    assert path.read_bytes() == content and list(tmp_path.iterdir()) == [path]


def test_a_template_of_several_lines_renders_as_in_hugging_face(tmp_path):
    template = """{% for message in messages %}
    {% if message['role'] == 'user' %}
{{ '<|user|>\\n' + message['content'] + eos_token }}
    {% else %}
{{ '<|assistant|>\\n' + message['content'] + eos_token }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}
<|assistant|>
{% endif %}
"""
    q = qdq.quantize_model(task_of("Llama", num_layers=1), "dynamic-int8")
    messages = [{"role": "user", "content": "Hi"}]
    render = jinja2.Template(template, trim_blocks=True, lstrip_blocks=True).render
    expected = render(messages=messages, eos_token="</s>", add_generation_prompt=True)
    paths = [export(q, tmp_path / name, chat_template=template).path for name in list(FILES)[1:]]
    with engine_for(paths[0]) as engine, engine.create_conversation() as chat:
        assert chat.render_message_to_string("Hi") == expected
    tokenizer = genai.Tokenizer(genai.Model(str(paths[1])))
    assert tokenizer.apply_chat_template(json.dumps(messages)) == expected


def test_the_tasks_own_stop_tokens_and_its_limit_on_positions(tmp_path):
    """Beyond the length of its pretraining, Phi-3 turns all positions by other angles."""
    tokenizer = models.Phi3Tokenizer(pieces("bpe", "<s>", "<|endoftext|>", "<|end|>"))
    scaling = {"rope_scaling_short_factor": [1.0] * 8, "rope_scaling_long_factor": [3.0] * 8}
    scaling |= {"rope_scaling_type": "su", "pretraining_sequence_length": 48}
    backbone = models.Phi3Backbone(**GROUPED, **scaling, max_sequence_length=96)
    task = models.Phi3CausalLM(backbone, models.Phi3CausalLMPreprocessor(tokenizer))
    q = qdq.quantize_model(with_lively_weights(task), "weights-int8")
    report = export(q, tmp_path / "folder", verify="The dog")
    assert tokenizer.token_to_id("<|end|>") in report.generation.stop_token_ids
    with pytest.raises(qdq.ExportError, match=r"rotary.* encodes positions in another way at 64"):
        export(q, tmp_path / "folder", context_length=64)


def test_a_mixture_of_experts(tmp_path):
    backbone = models.MixtralBackbone(**GROUPED | {"num_layers": 1}, num_experts=3)
    q = qdq.quantize_model(with_lively_weights(models.MixtralCausalLM(backbone)), "weights-int8")
    for name in ("m.tflite", "folder"):
        report = export(q, tmp_path / name, verify=random_ids(1, 9), allow_float=True)
        assert report.top1_agreement == 1


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy, tmp_path):
    task = task_of("Llama", num_layers=1, dtype=policy)
    q = qdq.quantize_model(task, "dynamic-int8")
    assert q.generate("The dog", max_length=12).startswith("The dog")
    assert export(q, tmp_path / "m.tflite", verify="The dog").top1_agreement > 0.9


def test_a_second_export_removes_its_own_tokenizer_and_not_the_users(tmp_path):
    q = qdq.quantize_model(task_of("GPT2", num_layers=1), "dynamic-int8")
    tokenizer = export(q, tmp_path / "folder").path / "tokenizer.json"
    q.preprocessor = None
    assert tokenizer.exists() and export(q, tmp_path / "folder") and not tokenizer.exists()
    tokenizer.write_text("{}")
    export(q, tmp_path / "folder")
    assert tokenizer.read_text() == "{}"


def test_a_padded_batch_and_beams_run_in_onnxruntime_genai(tmp_path):
    q = qdq.quantize_model(task_of("GPT2"), "weights-int8")
    model = genai.Model(str(export(q, tmp_path / "folder").path))
    tokenizer, prompts = genai.Tokenizer(model), ["The dog!", "A train left the station"]

    def generated(texts, **search):
        settings = genai.GeneratorParams(model)
        settings.set_search_options(batch_size=len(texts), **search)
        generator = genai.Generator(model, settings)
        generator.append_tokens(tokenizer.encode_batch(texts))
        for _ in range(8):
            generator.generate_next_token()
        return [generator.get_sequence(n)[-8:].tolist() for n in range(len(texts))]

    assert generated(prompts) == [generated([prompt])[0] for prompt in prompts]
    ids = np.int32([*tokenizer.encode(prompts[0]), *generated(prompts[:1])[0]])
    np.testing.assert_array_equal(logits_of(q, ids).argmax(-1)[-9:-1], ids[-8:])
    assert len(generated(prompts[:1], num_beams=3)[0]) == 8


def test_both_signatures_share_the_weights(tmp_path):
    task = task_of("Llama", hidden_dim=256, intermediate_dim=1024)
    q = qdq.quantize_model(task, "dynamic-int8")
    report = export(q, tmp_path / "m.tflite", context_length=128, verify=[[5, 6, 7]])
    assert report.size_bytes < 1.15 * task.count_params()
    assert [port.name for port in report.outputs[:2]] == ["logits", "kv_cache_k_0"]
    assert not [op for op in report.float_ops if "FULLY_CONNECTED" in op]
    assert "tokens a second for prefill" in str(report)


def test_heads_of_any_size_and_no_tokenizer(tmp_path):
    task = task_of("Llama", hidden_dim=24, num_layers=1)
    task.preprocessor = None
    q, ids = qdq.quantize_model(task, "weights-int8"), random_ids(2, 6)
    for name in ("m.tflite", "folder"):
        prompts = {"token_ids": ids, "padding_mask": np.arange(6) < np.c_[[1, 6]]}
        assert export(q, tmp_path / name, verify=prompts).top1_agreement == 1
    with pytest.raises(qdq.ExportError, match="needs a tokenizer"):
        export(q, tmp_path / "m.litertlm")
    with pytest.raises(ValueError, match="must be lists of token ids"):
        export(q, tmp_path / "folder", verify=["text"])


@pytest.mark.parametrize("name", FILES)
def test_verify_refuses_a_file_with_a_wrong_window(name, tmp_path, monkeypatch):
    def too_wide(*args):
        return attention_form.standard_form(*args)._replace(window=6)

    monkeypatch.setattr(program, "standard_form", too_wide)
    q = qdq.quantize_model(task_of("Mistral"), "dynamic-int8")
    with pytest.raises(qdq.ExportError, match="gives other probabilities"):
        export(q, tmp_path / name, verify=TEXT[0])
    assert not list(tmp_path.iterdir())


def test_a_bias_on_the_scores_is_refused_by_name(tmp_path):
    task = with_lively_weights(models.BloomCausalLM(models.BloomBackbone(**SIZES, num_heads=2)))
    with pytest.raises(qdq.ExportError, match=r"Layer '.*transformer_layer_0.*ALiBi"):
        export(qdq.quantize_model(task, "dynamic-int8"), tmp_path / "m.tflite")


def test_bad_arguments_name_their_cure(tmp_path):
    task = task_of("GPT2", num_layers=1)
    q = qdq.quantize_model(task, "dynamic-int8", target="litert")
    cases = [
        ("m.litertlm", {"context_length": None}, "Pass `context_length`"),
        ("m.litertlm", {"context_length": 300}, "can't take 300 tokens"),
        ("m.litertlm", {"batch_size": 2}, "`batch_size` is no option"),
        ("m.litertlm", {"chat_template": "chatml"}, "must be the text of a Jinja template"),
        ("m.litertlm", {"verify": TEXT[0] * 9}, "leaves room for an answer"),
        ("m.litertlm", {"verify": []}, "has no prompts"),
        ("m.tflite", {"verify": "The", "max_error": 1e-6}, "`max_error` is 1e-06"),
        ("folder", {}, r"set_target\(model, 'onnxruntime'\)"),
    ]
    for name, options, message in cases:
        with pytest.raises(ValueError, match=message):
            export(q, tmp_path / name, **options)
    with pytest.raises(ValueError, match="format='onnxruntime-genai'"):
        qdq.export(q, tmp_path / "m.onnx", context_length=48)
    with pytest.raises(qdq.ExportError, match="scheme 'dynamic-int8'"):
        export(qdq.quantize_model(task, "int8"), tmp_path / "m.litertlm")
    assert not list(tmp_path.iterdir())
    assert [port.name for port in qdq.export(q, tmp_path / "m.tflite").outputs] == ["logits"]


def test_the_memory_of_an_export_does_not_grow_with_the_model(tmp_path):
    code = """
        import re, sys, keras_hub, keras_qdq as qdq
        def memory(field):
            status = open("/proc/self/status").read()
            return int(re.findall(field + r":\\s*(\\d+)", status)[0]) * 1024
        for layers in (1, 8):
            backbone = keras_hub.models.LlamaBackbone(64, layers, 8, 1024, 3072, 8)
            q = qdq.quantize_model(keras_hub.models.LlamaCausalLM(backbone), "dynamic-int8")
            for name, format in (("m.tflite", None), ("folder", "onnxruntime-genai")):
                open("/proc/self/clear_refs", "w").write("5")
                before = memory("VmRSS")
                report = qdq.export(q, f"{sys.argv[1]}/{name}", format=format, context_length=32)
                print("added", memory("VmHWM") - before, report.size_bytes)
    """
    # With its own moving threshold, malloc keeps a share of the freed arrays that varies by run.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    lines = run_python(code, tmp_path, env=environment).splitlines()
    small, large = np.int64([line.split()[1:] for line in lines if "added" in line]).reshape(
        2, 2, 2
    )
    more_memory, more_weights = (large - small).T
    assert np.all(more_memory < 0.25 * more_weights)
