"""What Thunder's nvFuser executor must do otherwise for pinned draws. Uses private Thunder names."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from thunder.core.prims import PrimIDs
from thunder.core.trace import from_trace
from thunder.executors import nvfuserex_impl


def adjust_fusing(draws: Collection[Any], key_reader: str) -> None:
    """Once and for good. A trace with neither these draws nor that operator is fused as before."""
    executor = nvfuserex_impl.ex
    executor.fusion_pass = partial(_with_keys_read_early, executor.fusion_pass, key_reader)
    nvfuserex_impl.create_fd = partial(_with_padded_draws_cut, nvfuserex_impl.create_fd, draws)


def _with_keys_read_early(fusion_pass: Callable[[Any], Any], key_reader: str, trace: Any) -> Any:
    """Only neighbours are fused, so a key that is read just before each draw would part them all."""
    symbols = trace.bound_symbols
    if not any(symbol.sym.name == key_reader for symbol in symbols):
        return fusion_pass(trace)
    made_at: dict[str, int] = {}
    places = []
    for at, symbol in enumerate(symbols):
        places.append(made_at.get(symbol.args[0].name, -1) if symbol.sym.name == key_reader else at)
        for result in symbol.flat_proxy_outs:
            made_at.setdefault(result.name, at)
    hoisted = from_trace(trace)
    hoisted.bound_symbols = [symbols[at] for at in sorted(range(len(symbols)), key=places.__getitem__)]
    return fusion_pass(hoisted)


def _with_padded_draws_cut(
    create_fusion: Callable[..., Any], draws: Collection[Any], symbols: Sequence[Any], *rest: Any
) -> Any:
    """nvFuser would zero the edges of a draw that it pads, as `programs.fusion.shielded` describes."""
    padded: set[str] = set()
    for symbol in reversed(symbols):
        is_pad = symbol.sym.id in (PrimIDs.PAD, PrimIDs.CAT)
        if is_pad or any(result.name in padded for result in symbol.flat_proxy_outs):
            padded.update(operand.name for operand in symbol.flat_proxy_args)

    def shielded(symbol: Any) -> Any:
        is_padded_draw = symbol.sym in draws and symbol.output.name in padded
        return symbol.from_bsym(kwargs=symbol.kwargs | {"cut": True}) if is_padded_draw else symbol

    return create_fusion(list(map(shielded, symbols)), *rest)
