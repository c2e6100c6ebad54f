"""Exports that Hugging Face's own libraries load."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file

from perdure.errors import BadInput
from perdure.export.command import export_weights

SOURCE = """
    import peft, transformers

    PROMPT = dict(task_type="CAUSAL_LM", num_virtual_tokens=2)

    def base():
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config)

    def lora(**more):
        return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True, **more)

    def train(run):
        model = base()
        {make}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for step in {steps}:
            tokens = torch.randint(50, (2, 5))
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(run.folder)
        return {{"logits": model.eval()(torch.arange(5)[None]).logits[0, -1].tolist()}}
    """
MODELS = {
    "lora": "model = peft.get_peft_model(model, lora())",
    "dora": "model = peft.get_peft_model(model, lora(use_dora=True, bias='lora_only', modules_to_save=['ln_f']))",
    "a thawed layer": "model = peft.get_peft_model(model, lora()); model.transformer.ln_f.requires_grad_()",
    "prompt": "model = peft.get_peft_model(model, peft.PromptTuningConfig(**PROMPT))",
    "add_adapter": "model.add_adapter(lora())",
}


def trained(project, make, steps="run.steps(3, model=model)"):
    source = SOURCE.format(make=make, steps=steps)
    run = project.function(source).done_inline()
    exec((project.root / "train.py").read_text().replace("from faults import happen", ""), names := {})
    return run, names["base"]


def export(run, output, **options):
    defaults = {"best": False, "pin": None, "state": "model", "force": True, "trainable": True, "shard_size": "5GB"}
    return export_weights(run, output, **defaults | options)[0]


def logits(model):
    return model.eval()(torch.arange(5)[None]).logits[0, -1].tolist()


@pytest.mark.parametrize("kind", MODELS)
def test_peft_loads_what_was_trained(project, kind):
    import peft

    run, base = trained(
        project, MODELS[kind], "perdure.loop(range(3))" if kind == "lora" else "run.steps(3, model=model)"
    )
    ours = load_file(export(run, project.root / "out"))
    theirs = load_file(run.folder / "adapter_model.safetensors")
    torch.testing.assert_close({name: ours[name] for name in theirs}, theirs, rtol=0, atol=0)
    assert len(ours) - len(theirs) == 2 * (kind == "a thawed layer")
    with warnings.catch_warnings(action="error"):
        loaded = peft.PeftModel.from_pretrained(base(), project.root / "out")
    assert logits(loaded) == run.results["logits"] != logits(base())
    with pytest.raises(BadInput, match="PEFT's format is a folder"):
        export(run, project.root / "w.safetensors")


def test_an_adapter_that_was_merged_in_the_loop_is_told(project):
    make = "model = peft.get_peft_model(model, lora(init_lora_weights=False))"
    project.function(SOURCE.format(make=make, steps="run.steps(1, model=model)"))
    project.edit("train.py", "optimizer.zero_grad()", "model.merge_adapter()")
    with pytest.warns(UserWarning, match="applies it twice"):
        export(project.done_inline(), project.root / "out")


def test_an_adapter_that_peft_computes_is_refused_at_the_export_and_not_in_training(project):
    config = "peft.PrefixTuningConfig(**PROMPT, prefix_projection=True)"
    run, _ = trained(project, f"model = peft.get_peft_model(model, {config})")
    with pytest.raises(BadInput, match="call its save_pretrained"):
        export(run, project.root / "out")


def test_a_large_export_is_split_with_an_index_and_replaces_the_last_one_whole(project):
    run, base = trained(project, "pass")
    out, model = project.root / "out", base()
    export(run, out, trainable=False)
    assert "already exists" in project.cli("export", "c.toml", "-o", out, "--shard-size", "20kB", status=2).stderr
    index = json.loads(export(run, out, trainable=False, shard_size="20 kB").read_text())
    shards = sorted(set(index["weight_map"].values()))
    assert sorted(path.name for path in out.glob("*.safetensors")) == shards
    assert shards[0] == f"model-00001-of-{len(shards):05d}.safetensors"
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in model.state_dict().values())
    model.config.save_pretrained(out)
    assert logits(type(model).from_pretrained(out)) == run.results["logits"]
    export(run, out, trainable=False)
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.json", "model.safetensors"]
    for size in ("5", "0GB", "-1GB", "large"):
        with pytest.raises(BadInput, match="a size with its unit"):
            export(run, out, shard_size=size)
