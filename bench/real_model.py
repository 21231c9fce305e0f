#!/usr/bin/env python3
"""Trains distilgpt2 with Adam, saves it as bf16 after each step, and reports the size of each step's delta.

The text is this project's manual. Each save goes through `push --delta` and `pull`, and its bytes are compared.
"""

import argparse
import filecmp
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import torch  # type: ignore[import-not-found]
from safetensors.torch import save_file  # type: ignore[import-not-found]
from transformers import AutoModelForCausalLM, AutoTokenizer  # type: ignore[import-not-found]

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH = 4, 128


def deliver(binary: Path, home: Path, path: str) -> int | None:
    """The bytes of its delta, if it got one."""
    url = (home / "store").as_uri()
    for arguments in ["push", f"{home}/trainer", url, "--delta"], ["pull", url, f"{home}/worker"]:
        subprocess.run([binary, *arguments, "--keep=1", "--grace=0s"], check=True, capture_output=True, env={})
    if not filecmp.cmp(home / "trainer" / path, home / "worker" / path, shallow=False):
        raise SystemExit(f"error: the worker's {path} differs")
    deltas = json.loads((home / "store/.ckpt-sync/head").read_text()).get("deltas")
    return int(deltas[-1]["stored_bytes"]) if deltas else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a build of ckpt-sync")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rate", type=float, default=1e-6, help="the learning rate")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).float().train()
    optimizer = torch.optim.Adam(model.parameters(), lr=options.rate)
    text = "".join(page.read_text() for page in sorted((Path(__file__).parent.parent / "docs").glob("*.md")))
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
    ratios, before = [], None
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        for step in range(1, options.steps + 1):
            starts = torch.randint(len(tokens) - LENGTH, (BATCH,))
            batch = torch.stack([tokens[start : start + LENGTH] for start in starts])
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            weights = {name: value.detach().bfloat16() for name, value in model.named_parameters()}
            file = home / "trainer" / f"step_{step}" / "model.safetensors"
            file.parent.mkdir(parents=True)
            save_file(weights, file, metadata={"step": str(step)})
            (file.parent / "STABLE").touch()
            sent = deliver(options.binary.resolve(), home, f"step_{step}/{file.name}")
            values, size = torch.cat([value.flatten() for value in weights.values()]), file.stat().st_size
            if before is not None:
                ratios.append(size / (sent or size))
                changed = (values != before).float().mean()
                print(f"step {step}: {changed:.2%} of the values changed, {sent or size:,} of {size:,} bytes")
                shutil.rmtree(home / "trainer" / f"step_{step - 1}")
            before = values
    print(f"times fewer bytes: median {median(ratios):.0f}, from {min(ratios):.0f} to {max(ratios):.0f}")


if __name__ == "__main__":
    main()
