"""Compares every model class of the installed Transformers with eager attention.

Exits with 1 if any class gives another result without saying so, or fails with an obscure error.
"""

import argparse
import collections
import contextlib
import gc
import inspect
import logging
import multiprocessing
import random
import re
import resource
import sys
import warnings

import torch
import transformers
from verdicts import FAILURES, Outcome, Verdict, judge

_SECONDS_PER_STAGE = 40
_MEMORY_PER_CHILD = 6 << 30
_CLASSES_PER_CHILD = 25

torch.set_num_threads(1)  # A child that is forked after OpenMP has started its threads may hang.


def class_names(pattern):
    """Without importing them, which takes long."""
    return sorted(
        name
        for name, module in transformers._class_to_module.items()
        if re.fullmatch(r"models\.(?!auto\.).*\.modeling_\w+", module)
        and re.search("[A-Z]", name)
        and re.search(pattern, name)
        and not name.lower().endswith("pretrainedmodel")
    )


def _judge_each(names, sender):
    with open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + _MEMORY_PER_CHILD
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for name in names:
        try:
            candidate = getattr(transformers, name)
            is_model = inspect.isclass(candidate) and issubclass(
                candidate, transformers.PreTrainedModel
            )
        except ImportError as error:
            sender.send(Verdict({"import": (Outcome.NOT_RUNNABLE, str(error))}))
        else:
            sender.send(judge(candidate, announce=sender.send) if is_model else Verdict())


def judge_apart(names):
    """Yields a verdict for each name, from a child process in case it crashes or hangs."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_judge_each, args=(names, sender))
    gc.freeze()  # A collection in the child would copy all the parent's pages.
    child.start()
    gc.unfreeze()
    sender.close()
    num_done, stage = 0, "eager"
    with contextlib.suppress(EOFError):
        while num_done < len(names) and receiver.poll(_SECONDS_PER_STAGE):
            stage = receiver.recv()
            if isinstance(stage, Verdict):
                yield stage
                num_done, stage = num_done + 1, "eager"
    child.kill()
    child.join()
    if num_done < len(names):
        outcome = Outcome.NOT_RUNNABLE if stage == "eager" else Outcome.OBSCURE
        yield Verdict({"process": (outcome, f"it crashed or hung with {stage} attention")})
        yield from judge_apart(names[num_done + 1 :])


def sweep(names, verbose):
    verdicts = {}
    for first in range(0, len(names), _CLASSES_PER_CHILD):
        group = names[first : first + _CLASSES_PER_CHILD]
        for name, verdict in zip(group, judge_apart(group), strict=True):
            if verdict.checks:
                verdicts[name] = verdict
            for check, (outcome, remark) in verdict.checks.items():
                if verbose or outcome in (Outcome.REFUSED, *FAILURES):
                    print(f"{name} {check}: {outcome.value}. {remark}", flush=True)
    return verdicts


def summarise(verdicts):
    print(f"\nTransformers {transformers.__version__}, {len(verdicts)} model classes")
    counts = collections.Counter(verdict.outcome for verdict in verdicts.values())
    for outcome in Outcome:
        print(f"{counts[outcome]:6}  {outcome.value}")
    matches = collections.Counter(
        check
        for verdict in verdicts.values()
        for check, (outcome, _) in verdict.checks.items()
        if outcome is Outcome.MATCH and "use" not in verdict.checks
    )
    print("Checks that ran splitfuse and matched:")
    for check, count in matches.most_common():
        print(f"{count:6}  {check}")
    return int(any(counts[outcome] for outcome in FAILURES) or not verdicts)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the classes' names")
    parser.add_argument("--sample", type=int, help="check only this many classes, chosen at random")
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample")
    parser.add_argument("--verbose", action="store_true", help="print the outcome of every check")
    options = parser.parse_args(arguments)

    names = class_names(options.only)
    if options.sample is not None:
        names = sorted(random.Random(options.seed).sample(names, min(options.sample, len(names))))
    return summarise(sweep(names, options.verbose))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    judge(transformers.LlamaForCausalLM)  # The children inherit all that this imports.
    sys.exit(main())
