"""Memory to load many records, against the size of their token ids. Repeats a JSON Lines file. Linux only."""

import argparse
import itertools
import re
import tempfile
import time
from pathlib import Path

from colossal_lite.data.samples import load_tokenizer, read_samples


def megabytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSON Lines to repeat; by default, short sums")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--records", type=int, default=1_000_000)
    args = parser.parse_args()

    sums = (
        f'{{"question": "What is {n} plus {n % 997}?", "answer": "It is {n + n % 997}."}}' for n in itertools.count()
    )
    lines = itertools.cycle(args.data.read_text().strip().split("\n")) if args.data else sums
    tokenizer = load_tokenizer(args.model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.jsonl"
        with path.open("w") as file:
            file.writelines(line + "\n" for line in itertools.islice(lines, args.records))
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
        before, start = megabytes("VmRSS"), time.process_time()
        samples = read_samples(str(path), tokenizer, max_length=2048)
        seconds, growth = time.process_time() - start, megabytes("VmHWM") - before
        tokens = samples.counts["tokens"]
        print(f"file: {len(samples):,} records, {path.stat().st_size / 1e6:.0f} MB")
        print(f"token ids: {tokens:,}, {4 * tokens / 1e6:.0f} MB as int32")
        print(f"peak memory grew by {growth:.0f} MB, in {seconds:.0f} s of CPU time")


if __name__ == "__main__":
    main()
