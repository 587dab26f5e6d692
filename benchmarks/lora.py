"""The job of ``examples/finetune_lora.py`` beside Hugging Face's Trainer: ``python -m benchmarks.lora``.

Both train the same adapter on the same batches, with the same optimizer, schedule, validations and checkpoints, and
end with the best adapter in a folder. Each run is a process of its own, on one thread, and the two take turns. Times
are the processor's. The texts are the paragraphs of Python's own help topics.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import resource
import runpy
import signal
import statistics
import tempfile
import time
import types
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import Trainer, TrainingArguments

import torchpipe as tp
import torchpipe.recipes  # like Trainer, it is loaded before the clock starts

example = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "finetune_lora.py")))
ADAPTER = "adapter/adapter_model.safetensors"


def prepared(args):
    """The model, and ready batches for training and for validation."""
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    texts = sorted({" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")} - {""})
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    rows = example.tokenized(datasets.Dataset.from_dict({"text": texts}), tokenizer, min(512, args.tokens))
    count = args.updates * args.accumulate
    batches = list(itertools.islice(example.batches(rows, args.tokens), count + 1))
    tp.seed(0)
    return example.with_lora(args.model, 8), batches[:count], batches[count:]


def with_torchpipe(model, train, valid, args):
    example.finetune(model, train, valid, lambda prompts: prompts, args)


def trainer_for(model, train, valid, args, optimizer=None, **options):
    settings = TrainingArguments(
        args.out,
        max_steps=args.updates,
        gradient_accumulation_steps=args.accumulate,
        per_device_train_batch_size=1,  # each item is a whole batch
        per_device_eval_batch_size=1,
        train_sampling_strategy="sequential",
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **options,
    )
    return Trainer(model, settings, lambda items: items[0], train, valid, optimizers=(optimizer, None))


def with_trainer(model, train, valid, args):
    schedule = {"learning_rate": args.lr, "lr_scheduler_type": "cosine", "warmup_steps": args.updates // 10}
    rounds = {"eval_strategy": "steps", "eval_steps": args.validate_every, "save_steps": args.validate_every}
    best = {"load_best_model_at_end": True, "save_total_limit": 2, "prediction_loss_only": True}
    trainer = trainer_for(model, train, valid, args, **schedule, **rounds, **best)
    trainer.train()
    trainer.save_model(args.out / "adapter")


def measured(job, args, kill_at=None):
    model, train, valid = prepared(args)
    clock = [time.process_time()]

    def after_update(*_):
        if len(clock) == kill_at:
            signal.raise_signal(signal.SIGKILL)
        clock.append(time.process_time())

    register_optimizer_step_post_hook(after_update)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        job(model, train, valid, args)
    seconds = time.process_time() - clock[0]
    tokens = torch.stack([(batch["labels"][:, 1:] != -100).sum() for batch in train]).view(args.updates, -1).sum(1)
    # The updates that follow neither the start nor a validation, which is nearly all of them in a long job.
    plain = [number for number in range(len(clock) - 1) if number % args.validate_every]
    return {
        "tokens/s, whole job": int(tokens.sum()) / seconds,
        "tokens/s, in between": int(tokens[plain].sum()) / sum(clock[at + 1] - clock[at] for at in plain),
        "peak memory, MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        "run folder, MB": megabytes(args.out),
        "updates": len(clock) - 1,
    }


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def errors_of_accumulation(args):
    """How far one accumulated update of SGD is from that of the joined batch, relative to its length."""
    args = argparse.Namespace(**{**vars(args), "updates": 1, "accumulate": 4, "tokens": 64})

    def update(train_with):
        model, train, _ = prepared(args)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for parameter in trained:
            torch.nn.init.normal_(parameter, std=0.02)  # LoRA starts with zeros, which make half the gradients 0
        before = torch.nn.utils.parameters_to_vector(trained).detach()
        with contextlib.redirect_stdout(io.StringIO()):
            train_with(model, train, torch.optim.SGD(trained, 1.0))
        return torch.nn.utils.parameters_to_vector(trained).detach() - before

    def joined(model, train, optimizer):
        rows = [ids[mask.bool()] for batch in train for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]
        model(**example.pad([{"input_ids": row.tolist()} for row in rows])).loss.backward()
        optimizer.step()

    def ours(model, train, optimizer):
        tp.fit(model, train, optimizer=optimizer, updates=1, accumulate=4, device="cpu", progress=False)

    def theirs(model, train, optimizer):
        options = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "save_strategy": "no"}
        trainer_for(model, train, None, args, optimizer, **options).train()

    expected = update(joined)
    return [float((update(each) - expected).norm() / expected.norm()) for each in (ours, theirs)]


def in_a_process(function, *arguments):
    """What ``function`` returns, or None if it is killed."""
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    process = fork.Process(target=lambda: theirs.send(function(*arguments)))
    process.start()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise SystemExit(process.exitcode)
    return ours.recv() if ours.poll() else None


def compare(into, rounds):
    results = {with_torchpipe: [], with_trainer: []}
    for turn in range(rounds):
        for job in list(results)[:: -1 if turn % 2 else 1]:
            results[job].append(in_a_process(measured, job, into(f"{job.__name__}-{turn}")))
    print(f"{'':20}{'torchpipe':>12}{'Trainer':>12}{'ratio':>8}  in each turn")
    for name in ("tokens/s, whole job", "tokens/s, in between", "peak memory, MB", "run folder, MB"):
        ours, theirs = ([result[name] for result in each] for each in results.values())
        ratios = [first / second for first, second in zip(ours, theirs)]
        medians = f"{statistics.median(ours):12.1f}{statistics.median(theirs):12.1f}{statistics.median(ratios):7.2f}x"
        print(f"{name:20}{medians}  {' '.join(f'{ratio:.2f}' for ratio in ratios)}", flush=True)
    print(f"One of torchpipe's checkpoints has {megabytes(into('with_torchpipe-0').out / 'checkpoints'):.1f} MB.")


def kill_and_resume(into):
    args = into("killed")
    kill_at = args.validate_every + 1
    assert in_a_process(measured, with_torchpipe, args, kill_at) is None
    again = in_a_process(measured, with_torchpipe, args)["updates"]
    is_same = (args.out / ADAPTER).read_bytes() == (into("with_torchpipe-0").out / ADAPTER).read_bytes()
    print(f"Killed in update {kill_at}, it made {again} more. Its adapter is the unbroken run's: {is_same}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--updates", type=int, default=4)
    parser.add_argument("--validate-every", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=384)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speed-only", action="store_true", help="leave out the kill and the joined batch")
    options = parser.parse_args()
    if not 2 <= options.validate_every < options.updates:
        parser.error("--validate-every must be at least 2, and less than --updates")
    with tempfile.TemporaryDirectory() as folder:

        def into(name):
            return argparse.Namespace(**vars(options), out=Path(folder, name), lr=5e-4, precision=None, prompt=["-"])

        compare(into, options.rounds)
        if not options.speed_only:
            kill_and_resume(into)
            ours, theirs = in_a_process(errors_of_accumulation, into("accumulated"))
            print(f"An accumulated update is off the joined batch's by {ours:.1e}, and Trainer's by {theirs:.1e}.")


if __name__ == "__main__":
    main()
