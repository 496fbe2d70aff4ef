"""A task's Lightning callbacks, against what Lightning itself does with them."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks as stock
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor

from stagewise.core.console import UserError
from stagewise.training.checkpoints import Checkpoints
from stagewise.training.model_file import weights_sha256
from tests.engine.line import SLOPES, STEPS_PER_EPOCH, Fitting, column, interrupt_at, slopes, train

EVERY_ATTEMPT = "setup", "on_fit_start", "on_train_start", "teardown"
ONCE = (
    *(f"on_{it}_{end}" for it in ("train_epoch", "train_batch") for end in ("start", "end")),
    *(f"on_{it}_{end}" for it in ("validation", "validation_epoch") for end in ("start", "end")),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step"),
    *("on_train_end", "on_fit_end"),
)


class Diary(Callback):
    def __init__(self, hooks=ONCE):
        self.entries = []
        for hook in hooks:
            setattr(self, hook, lambda trainer, *_, hook=hook, **__: self.note(hook, trainer))

    def note(self, hook, trainer):
        ended = hook in ("on_train_end", "on_fit_end", "teardown")
        self.entries.append((hook, trainer.global_step, None if ended else trainer.current_epoch))

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


def having(*callbacks, **options):
    task = Fitting(**options)
    task.own_callbacks = callbacks
    return task


@pytest.mark.filterwarnings("ignore")
def test_hooks_fire_in_lightnings_own_order_with_its_counters():
    class Plain(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return self.weight.sum()

        def validation_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    ours, theirs = Diary(EVERY_ATTEMPT + ONCE), Diary(EVERY_ATTEMPT + ONCE)
    train(having(ours), max_epochs=3, check_val_every_n_epoch=3)
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    options = {"max_epochs": 3, "check_val_every_n_epoch": 3, "num_sanity_val_steps": 0}
    trainer = Trainer(accelerator="cpu", callbacks=theirs, **options, **off)
    trainer.fit(Plain(), iter_of(STEPS_PER_EPOCH), iter_of(1))
    assert ours.entries == theirs.entries


def iter_of(count):
    return torch.utils.data.DataLoader(range(count))


@pytest.mark.parametrize("step", [3, STEPS_PER_EPOCH, 2 * STEPS_PER_EPOCH])
def test_a_resumed_callback_sees_what_an_uninterrupted_one_does(step, tmp_path):
    options = {"max_epochs": 2, "runtime": {"checkpoint_seconds": 1e-9}}
    with pytest.raises(SystemExit):
        train(having(Diary(), each_step=interrupt_at(step)), Checkpoints(tmp_path), **options)
    resumed = train(having(second := Diary()), Checkpoints(tmp_path), **options)
    train(having(whole := Diary()), **options)
    assert resumed.resumed_from_step == step
    assert second.entries == whole.entries
    assert weights_sha256(resumed.model) == weights_sha256(train(**options).model)


def test_lightnings_early_stopping_ends_the_run_and_its_patience_outlasts_a_resume(tmp_path):
    def run(**task):
        callbacks = EarlyStopping("valid_loss", patience=3), LearningRateMonitor()
        task = having(*callbacks, valid_slopes=-SLOPES, **task)
        return train(task, Checkpoints(tmp_path), lr=0.01, early_stopping=None)

    with pytest.raises(SystemExit):
        run(each_step=interrupt_at(3 * STEPS_PER_EPOCH + 2))
    assert column(run(), "epoch") == [1, 2, 3, 4]


def test_a_callback_reaches_the_network_and_the_batch_and_can_stop_within_an_epoch():
    class Stop(Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            self.log("largest", pl_module(batch[0]).max())
            assert {"largest"} == trainer.callback_metrics.keys()
            assert outputs["loss"] > 0
            trainer.should_stop = batch_idx == 2

    assert column(train(having(Stop())), "step") == [3]


def test_a_stop_before_the_first_step_leaves_a_validated_model():
    (task := Fitting()).own_callbacks = stock.Timer("00:00:00:00")  # one needs no list
    assert column(train(task), "step") == [1]


def test_averaged_weights_are_the_mean_of_the_steps_and_resume_exactly(tmp_path):
    options = {"max_epochs": 3, "load_best": False}
    task = having(stock.WeightAveraging(), each_step=interrupt_at(10))
    with pytest.raises(SystemExit):
        train(task, Checkpoints(tmp_path), **options)
    resumed = train(having(stock.WeightAveraging()), Checkpoints(tmp_path), **options)
    assert weights_sha256(resumed.model) == weights_sha256(
        train(having(stock.WeightAveraging()), **options).model
    )
    last = slopes(train(plain := Fitting(), **options).model)
    np.testing.assert_allclose(slopes(resumed.model), np.mean([*plain.weights[1:], last], 0), 1e-5)


@pytest.mark.filterwarnings("ignore:Using ModelCheckpoint with manual")
def test_lightnings_own_checkpoints_are_named_for_their_step(tmp_path):
    saving = stock.ModelCheckpoint(tmp_path, save_top_k=-1, every_n_train_steps=10)
    train(having(saving), max_epochs=3)
    assert {it.stem for it in tmp_path.iterdir()} == {"epoch=1-step=10", "epoch=2-step=20"}


@pytest.mark.parametrize(
    ("callback", "other"),
    [
        (stock.StochasticWeightAveraging(0.05), "Lightning's WeightAveraging"),
        (stock.BackboneFinetuning(), "the task's `optimizer` and `scheduler`"),
        (stock.TQDMProgressBar(), "runtime.progress"),
    ],
)
def test_a_callback_that_needs_lightnings_own_loops_is_refused(callback, other):
    with pytest.raises(UserError, match=f"does not fit this trainer; use {other}"):
        train(having(callback))


@pytest.mark.parametrize("hook", ["on_validation_batch_end", "on_test_end", "on_predict_start"])
def test_a_hook_that_would_never_fire_is_refused_before_training(hook):
    task = having(stock.LambdaCallback(**{hook: print}))
    with pytest.raises(UserError, match=f"LambdaCallback: this trainer would never call {hook}"):
        train(task)
    assert not task.batches


def test_a_callback_hears_of_each_zeroing_and_of_an_error():
    diary = Diary(["on_before_zero_grad", "on_exception"])
    with pytest.raises(ZeroDivisionError):
        train(having(diary, each_step=lambda number: 1 / (2 - number)))
    assert [hook for hook, *_ in diary.entries] == ["on_before_zero_grad"] * 2 + ["on_exception"]


def test_a_state_that_no_checkpoint_could_load_is_refused_before_training():
    (diary := Diary()).entries.append(np.ones(2))
    with pytest.raises(UserError, match=r"callback 0 \(Diary\): its state_dict may hold only"):
        train(task := having(diary))
    assert not task.batches


@pytest.mark.slow
def test_one_ranks_callback_stops_both(toy):
    method = """    def callbacks(self):
        from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor

        def stop(trainer, _module):
            trainer.should_stop = trainer.global_rank == 1 and trainer.current_epoch == 1

        return [LambdaCallback(on_train_epoch_end=stop), LearningRateMonitor()]

"""
    toy.edit("stages/toy/task.py", "    def calibrate", f"{method}    def calibrate")
    toy.configure(runtime={"devices": 2, "logger": "CSVLogger"})
    toy.train()
    assert toy.json("metrics/train.json")["epochs"] == 2
    assert len(list(toy.root.glob("logs/CSVLogger/*/metrics.csv"))) == 1
