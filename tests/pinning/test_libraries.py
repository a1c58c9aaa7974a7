"""Pinned models inside other people's trainers, each judged against the unpinned run."""

import copy
from functools import partial

import diffusers
import lightning
import peft
import pytest
import timm
import torch
import transformers
from pinning_tools import seeded
from torch import nn
from torch.utils.data import DataLoader

import rngparity
from rngparity import pin, pin_info

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("rng_guard")]
alike = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
TOKENS = torch.randint(3, 50, (8, 6), generator=torch.Generator().manual_seed(0))


def gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **tokens, initializer_range=0.5))


def train(model, folder, resume=None, **options):
    """The losses of training and of evaluation, from the step at which it starts."""
    rows = [{"input_ids": row, "labels": row, "not_an_argument": "text"} for row in TOKENS]
    steps = {"max_steps": 4, "logging_steps": 1, "eval_steps": 2, "save_steps": 2, "eval_strategy": "steps"}
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "learning_rate": 1e-2}
    arguments = transformers.TrainingArguments(
        folder, **steps, **sizes, use_cpu=True, disable_tqdm=True, **options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2])
    trainer.train(resume_from_checkpoint=resume)
    return {
        key: [row[key] for row in trainer.state.log_history if key in row] for key in ("loss", "eval_loss")
    }


def test_trainer_with_eagers_streams_trains_evaluates_and_saves(tmp_path):
    fast = pin(gpt2(), "aot_eager")
    losses = train(fast, tmp_path / "pinned")
    alike(losses, train(gpt2(), tmp_path / "plain"))
    assert len(losses["eval_loss"]) == 2 and pin_info(fast).draws
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pinned/checkpoint-4")
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    alike(loaded.state_dict(), fast.state_dict())


@pytest.mark.rest
def test_trainer_with_philox_streams_resumes_with_checkpointing(tmp_path):
    whole = train(pin(gpt2(), "eager", "philox"), tmp_path / "whole")
    fast = pin(gpt2(), "aot_eager", "philox")
    alike(
        train(fast, tmp_path / "resumed", str(tmp_path / "whole/checkpoint-2"), gradient_checkpointing=True),
        whole,
    )
    assert whole["loss"] != train(gpt2(), tmp_path / "plain")["loss"]


@pytest.mark.rest
def test_trainer_with_mixed_precision(tmp_path):
    run = partial(train, folder=tmp_path, bf16=True)
    alike(run(pin(gpt2(), "dynamo")), run(gpt2()))


@pytest.mark.parametrize(
    ("executor", "streams", "do_sample"), [("aot_eager", "eager", True), ("eager", "philox", False)]
)
def test_generate(executor, streams, do_sample):
    def generate(model):
        return model.generate(ids, attention_mask=(ids != 0).long(), max_new_tokens=3, do_sample=do_sample)

    model, ids = gpt2().eval(), torch.tensor([[0, 0, 0, 5, 6], [7, 8, 9, 10, 11]])
    assert seeded(generate, pin(model, executor, streams)).equal(seeded(generate, model))


def test_reformers_reversible_layers_have_the_right_gradient():
    sizes = {"hidden_size": 8, "attention_head_size": 4, "num_attention_heads": 2, "feed_forward_size": 8}
    config = transformers.ReformerConfig(
        **sizes, vocab_size=50, attn_layers=["local"] * 2, axial_pos_embds=False, local_attn_chunk_length=6
    )
    config.hidden_dropout_prob = config.initializer_range = 0.3
    fast = pin(transformers.ReformerModel(config).double(), "eager", "philox")
    x, direction = torch.randn(2, 2, 6, 8, dtype=torch.float64)

    def loss(x):
        seeds = iter(range(100))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "seed", lambda: next(seeds))
            return seeded(fast, inputs_embeds=x).last_hidden_state.sin().sum()

    loss(x.requires_grad_()).backward()
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    alike((x.grad * direction).sum(), slope)


class Regression(lightning.LightningModule):
    """It has no `forward`, as many have not."""

    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, width), nn.Dropout(0.3), nn.Linear(width, 1))

    def training_step(self, batch, batch_idx):
        loss = self.net(batch + torch.randn_like(batch)).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("held_out", self.net(batch + torch.randn_like(batch)).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class KeyedRegression(Regression):
    def training_step(self, batch, batch_idx):
        with rngparity.keyed(1234, self.global_step):
            return super().training_step(batch, batch_idx)


def fit(model, epochs=2, validates=True, resume=None):
    loader = DataLoader(TOKENS / 50, batch_size=4)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
    trainer.fit(model, loader, loader if validates else None, ckpt_path=resume)
    return trainer


@pytest.mark.rest
def test_lightning_fits_and_validates_compiled():
    def results(model):
        trainer = fit(model)
        return model.state_dict(), trainer.validate(model, trainer.val_dataloaders, verbose=False)

    fast = pin(Regression(), "aot_eager")
    alike(results(fast), results(Regression()))
    assert {draw.op for draw in pin_info(fast).draws} == {"randn_like", "dropout"}
    philox = [results(pin(Regression(), executor, "philox")) for executor in ("eager", "aot_eager")]
    alike(*philox)
    assert philox[0][1] != results(Regression())[1]


def test_lightning_resumes_a_keyed_run_with_or_without_validation(tmp_path):
    whole, resumed = pin(KeyedRegression(), "eager", "philox"), pin(KeyedRegression(), "aot_eager", "philox")
    fit(whole)
    fit(pin(KeyedRegression(), "aot_eager", "philox"), 1, validates=False).save_checkpoint(
        tmp_path / "half.ckpt"
    )
    fit(resumed, resume=tmp_path / "half.ckpt")
    alike(resumed.state_dict(), whole.state_dict())
    assert Regression.load_from_checkpoint(tmp_path / "half.ckpt").hparams.width == 8


def step(model, *args, **kwargs):
    def run():
        model.zero_grad()
        output = model(*args, **kwargs)
        loss = output.square().mean() if isinstance(output, torch.Tensor) else output[0].square().mean()
        loss.backward()
        return loss, [each.grad for each in model.parameters() if each.grad is not None], torch.rand(1)

    return seeded(run)


@pytest.mark.parametrize("pins_first", [False, True])
@pytest.mark.rest
def test_peft(pins_first, tmp_path):
    def adapted(model):
        config = peft.LoraConfig(
            "CAUSAL_LM", r=2, lora_dropout=0.3, init_lora_weights=False, fan_in_fan_out=True
        )
        return seeded(peft.get_peft_model, model, config).train()

    pinned = pin(gpt2(), "aot_eager") if pins_first else pin(adapted(gpt2()), "aot_eager")
    fast = adapted(pinned) if pins_first else pinned
    alike(step(fast, input_ids=TOKENS, labels=TOKENS), step(adapted(gpt2()), input_ids=TOKENS, labels=TOKENS))
    assert len(pin_info(pinned).draws) == 5
    fast.save_pretrained(tmp_path)
    alike(peft.PeftModel.from_pretrained(gpt2(), tmp_path).state_dict(), fast.state_dict())


def test_timm_with_stochastic_depth():
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2, "num_classes": 3}
    model = timm.models.VisionTransformer(**sizes, drop_path_rate=0.4, attn_drop_rate=0.2, pos_drop_rate=0.2)
    images, fast = torch.randn(4, 3, 8, 8), pin(copy.deepcopy(model), "aot_eager")
    alike(step(fast, images), step(model, images))
    fast = pin(model, "eager", "philox")
    alike(seeded(lambda: fast.forward_head(fast.forward_features(images))), seeded(fast, images))


def test_a_diffusers_pipeline_runs_and_loads_again(tmp_path):
    def sample(unet):
        pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
        pipeline.set_progress_bar_config(disable=True)
        return pipeline, seeded(pipeline, num_inference_steps=2, output_type="np").images

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(
        4, **blocks, layers_per_block=1, norm_num_groups=2, dropout=0.3, mid_block_type=None
    )
    pipeline, images = sample(pin(unet, "aot_eager"))
    alike(images, sample(unet)[1])
    assert pin_info(pipeline.unet).draws
    pipeline.save_pretrained(tmp_path)
    loaded = diffusers.DDPMPipeline.from_pretrained(tmp_path).unet
    assert type(loaded) is diffusers.UNet2DModel
    alike(loaded.state_dict(), unet.state_dict())
