"""An executor with numbers of its own and, if asked, one fault in the stream of one draw."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import rngparity

aten = torch.ops.aten
MASKS = {aten.bernoulli_.float, aten.bernoulli.default}
CONTINUOUS = {
    aten.rand_like.default,
    aten.uniform_.default,
    aten.randn_like.default,
    aten.randn.default,
    aten.exponential_.default,
}
DRAWS = {*MASKS, *CONTINUOUS, aten.randint.low}


@dataclass(frozen=True)
class Site:
    """One draw of one call.

    Attributes:
        made: The streams so far since the generator was seeded, by call and draw.
        again: Draws more honest numbers.
    """

    op: Any
    call: int
    draw: int
    numbers: Tensor
    made: dict[tuple[int, int], Tensor]
    again: Callable[[], Tensor]


@dataclass(frozen=True)
class Fault:
    """`size` is in the unit of the detection limit `limit`. A fault with no limit must always be found."""

    draw: int
    spoil: Callable[[Site], Tensor]
    limit: str | None = None
    size: float = 0


@dataclass
class Memory:
    made: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    sites: list[Site] = field(default_factory=list)
    call: int = 0
    end: Tensor | None = None


class _Spoiling(TorchDispatchMode):
    def __init__(self, fault: Fault | None, memory: Memory) -> None:
        super().__init__()
        self.fault, self.memory = fault, memory

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, memory = op(*args, **(kwargs or {})), self.memory
        if op not in DRAWS:
            return result

        def again() -> Tensor:
            return op(*(a.clone() if isinstance(a, Tensor) else a for a in args), **(kwargs or {}))

        site = Site(op, memory.call, len(memory.sites), result.clone().contiguous(), memory.made, again)
        memory.sites.append(site)
        # Real kernels go wrong for some shapes only, so the harness's square probes are spared.
        if self.fault and site.draw == self.fault.draw and result.shape[-2:] != (256, 256):
            result.copy_(self.fault.spoil(site).view(result.shape))
        memory.made[site.call, site.draw] = result.clone().contiguous()
        return result


def executor(fault: Fault | None, memory: Memory | None = None) -> rngparity.Executor:
    def compile(fn: Any) -> Any:
        own = memory or Memory()

        def run(*args: Any) -> Any:
            follows = own.end is not None and torch.get_rng_state().equal(own.end)
            own.call, own.sites = own.call + 1 if follows else 0, []
            torch.rand(11)
            with _Spoiling(fault, own):
                result = fn(*args)
            own.end = torch.get_rng_state()
            return result

        return run

    return rngparity.Executor("planted", compile)


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _pasted(numbers: Tensor, at: int, piece: Tensor | float, length: int) -> Tensor:
    flat = numbers.flatten().clone()
    flat[at : at + length] = piece
    return flat


def _is_like(a: Site, b: Site) -> bool:
    return a.op is b.op and a.op is not aten.bernoulli.default and a.numbers.shape == b.numbers.shape


def _copy_within(rng: random.Random, site: Site, _: list[Site]) -> Fault:
    size = site.numbers.numel()
    length = round(_log_uniform(rng, 2, size // 2))
    source = rng.randint(0, size - 2 * length)
    target = rng.randint(source + length, size - length)

    def spoil(s: Site) -> Tensor:
        return _pasted(s.numbers, target, s.numbers.flatten()[source : source + length], length)

    return Fault(site.draw, spoil, "run", length)


def _copy_from(rng: random.Random, site: Site, key: Callable[[Site], tuple[int, int] | None]) -> Fault:
    size = site.numbers.numel()
    length = size if rng.random() < 0.3 else round(_log_uniform(rng, 2, size))
    source, target = rng.randint(0, size - length), rng.randint(0, size - length)

    def spoil(s: Site) -> Tensor:
        if (earlier := key(s)) is None:
            return s.numbers
        return _pasted(s.numbers, target, s.made[earlier].flatten()[source : source + length], length)

    return Fault(site.draw, spoil, "run", length)


def _copy_between_draws(rng: random.Random, site: Site, sites: list[Site]) -> Fault | None:
    twin = next((other for other in sites[: site.draw] if _is_like(other, site)), None)
    return twin and _copy_from(rng, site, lambda s: (s.call, twin.draw))


def _copy_between_calls(rng: random.Random, site: Site, _: list[Site]) -> Fault:
    gap = rng.randint(1, 7)
    return _copy_from(rng, site, lambda s: (s.call - gap, s.draw) if s.call >= gap else None)


def _one_call_repeats(rng: random.Random, site: Site, _: list[Site]) -> Fault:
    first, second = sorted(rng.sample(range(8), 2))
    return _copy_from(rng, site, lambda s: (first, s.draw) if s.call == second else None)


def _period(rng: random.Random, site: Site, _: list[Site]) -> Fault:
    size = site.numbers.numel()
    period = round(_log_uniform(rng, 2, size - 1))
    return Fault(site.draw, lambda s: s.numbers.flatten()[torch.arange(size) % period], "run", size - period)


def _repeated_rows(rng: random.Random, site: Site, _: list[Site]) -> Fault:
    dim = rng.choice([d for d, length in enumerate(site.numbers.shape) if length > 1])
    size, rows = site.numbers.numel(), site.numbers.shape[dim]
    run = size // math.prod(site.numbers.shape[:dim]) * (rows - 1) // rows
    return Fault(site.draw, lambda s: s.numbers.narrow(dim, 0, 1).expand_as(s.numbers).clone(), "run", run)


def _transposed(rng: random.Random, site: Site, _: list[Site]) -> Fault:
    def spoil(s: Site) -> Tensor:
        return s.made[s.call - 1, s.draw].mT.flatten() if s.call % 2 else s.numbers

    return Fault(site.draw, spoil, "run", site.numbers.numel())


def _shuffled(rng: random.Random, site: Site, _: list[Site]) -> Fault | None:
    if site.op not in CONTINUOUS or site.numbers.dtype is torch.bfloat16:
        return None
    order = torch.tensor(rng.sample(range(site.numbers.numel()), site.numbers.numel()))
    return Fault(site.draw, lambda s: s.made[s.call - 1, s.draw].flatten()[order] if s.call else s.numbers)


def _stuck(rng: random.Random, site: Site, _: list[Site]) -> Fault:
    size = site.numbers.numel()
    length = round(_log_uniform(rng, 1, size / 2))
    at = size - length if rng.random() < 0.5 else rng.randint(0, size - length)
    value = rng.choice(site.numbers.flatten().tolist())
    return Fault(site.draw, lambda s: _pasted(s.numbers, at, value, length), "stuck", length)


def _impossible(rng: random.Random, site: Site, _: list[Site]) -> Fault | None:
    if site.op is aten.bernoulli_.float:  # its product with a zero operand would not show it
        return None
    is_normal = site.op in (aten.randn.default, aten.randn_like.default)
    at, value = rng.randrange(site.numbers.numel()), math.inf if is_normal else -5
    return Fault(site.draw, lambda s: _pasted(s.numbers, at, value, 1))


def _wrong_rate(rng: random.Random, site: Site, _: list[Site]) -> Fault | None:
    if site.op is not aten.bernoulli_.float:
        return None
    share = _log_uniform(rng, 0.002, 0.3)
    kept = float(torch.cat([site.again().flatten() for _ in range(200)]).double().mean())

    def spoil(s: Site) -> Tensor:
        return s.numbers * (torch.rand(s.numbers.shape) >= share)

    return Fault(site.draw, spoil, "rate", kept * share)


def _wrong_scale(rng: random.Random, site: Site, _: list[Site]) -> Fault | None:
    if site.op not in CONTINUOUS:
        return None
    scale = 1 - _log_uniform(rng, 0.005, 0.5)
    sample = torch.cat([site.again().flatten() for _ in range(1 + 10**5 // site.numbers.numel())]).double()
    points = sample.quantile(torch.arange(1, 16).double() / 16)
    moved = ((sample * scale)[:, None] < points).double().mean(0) - (sample[:, None] < points).double().mean(
        0
    )
    return Fault(site.draw, lambda s: s.numbers * scale, "rate", float(moved.abs().max()))


KINDS: dict[str, Callable[[random.Random, Site, list[Site]], Fault | None]] = {
    "copied within a draw": _copy_within,
    "copied from another draw": _copy_between_draws,
    "copied from an earlier call": _copy_between_calls,
    "copied once, among eight calls": _one_call_repeats,
    "a period": _period,
    "repeated rows": _repeated_rows,
    "transposed": _transposed,
    "shuffled": _shuffled,
    "stuck positions": _stuck,
    "an impossible value": _impossible,
    "a wrong rate": _wrong_rate,
    "a wrong scale": _wrong_scale,
}
