"""Draws the output of `sluice bench --json` as bars: how many times faster than each baseline.

Usage: sluice bench --json | python bench/chart.py > docs/performance.svg
"""

import json
import math
import sys

LEFT, ROW, PER_DOUBLING, LEAST = 290, 22, 52, 0.25
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)


def x_of(ratio: float) -> int:
    return round(LEFT + PER_DOUBLING * math.log2(max(ratio, LEAST) / LEAST))


def text(x: int, y: int, anchor: str, words: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'


def main() -> None:
    bars = [
        (f"{case} against {name}", seconds / result["seconds"])
        for case, result in json.load(sys.stdin).items()
        for name, seconds in result["baselines"].items()
    ]
    bottom = ROW * (len(bars) + 1)
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="780" height="{bottom + 2 * ROW}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
    )
    for tick in TICKS:
        colour = "#333" if tick == 1 else "#e4e4e4"
        print(f'<path d="M{x_of(tick)} 12V{bottom}" stroke="{colour}"/>')
        print(text(x_of(tick), bottom + 14, "middle", f"{tick}x"))
    for row, (label, ratio) in enumerate(bars, 1):
        begin, end = sorted((x_of(1), x_of(ratio)))
        colour = "#2a6fb0" if ratio >= 1 else "#c8662b"
        print(f'<path d="M{begin} {row * ROW}H{end}" stroke="{colour}" stroke-width="14"/>')
        print(text(LEFT - 10, row * ROW + 4, "end", label))
        print(text(end + 6, row * ROW + 4, "start", f"{ratio:.2f}"))
    print(text(x_of(4), bottom + 34, "middle", "Sluice's speed over the baseline's"))
    print("</svg>")


if __name__ == "__main__":
    main()
