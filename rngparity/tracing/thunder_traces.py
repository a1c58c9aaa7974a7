"""Finding and exposing draws in Thunder's first trace, which holds them all in order. It imports Thunder."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from thunder.core import devices, dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.trace import from_trace, tracectx
from thunder.core.transform_common import Transform
from thunder.core.transforms import add_transform

from rngparity.core.blame import own_code
from rngparity.core.draws import Exposure, Line, ObservedDraw, Site, chosen_draws, spread
from rngparity.tracing.catalogue import CALLS, canonical, draws_with

Symbol = Any  # a bound symbol: one call in a trace


def uses_generator(symbol: Symbol) -> bool:
    return draws_with(symbol.sym.name, symbol.args, symbol.kwargs)


def is_draw(symbol: Symbol) -> bool:
    return uses_generator(symbol) or symbol.sym.name == "uniform_philox"  # which is given its seed


def holds_draw(symbol: Symbol) -> bool:
    return is_draw(symbol) or any(map(holds_draw, symbol.subsymbols))


def line_of(symbol: Symbol) -> Line | None:
    positions = symbol.source_positions
    return Line(symbol.source_filename, positions.lineno) if positions else None


def flattened(
    symbols: Sequence[Symbol], decomposed: bool = False, outer: Site | None = None
) -> Iterator[tuple[Symbol, Site | None]]:
    """Each symbol, or its parts if a draw must be reached inside it; each draw with its site."""
    for symbol in symbols:
        site = (outer or Site(symbol.sym.name)) if is_draw(symbol) else None
        call = CALLS.get(canonical(symbol.sym.name))
        is_decomposed = decomposed and not outer and call is not None and call.reveal_decomposed is not None
        if (site and not is_decomposed) or not any(map(holds_draw, symbol.subsymbols)):
            yield symbol, site
            continue
        for part in symbol.subsymbols:
            if part.source_positions is None:
                part.source_filename, part.source_positions = symbol.source_filename, symbol.source_positions
        yield from flattened(symbol.subsymbols, decomposed, Site(site.op, decomposed=True) if site else outer)


def with_more_inputs(epilogue: Any, name: str, forms: Sequence[dict[str, Any]]) -> tuple[Any, list[Any]]:
    """A copy of the epilogue, less its `return`, that takes a further tensor of each form; and those."""
    longer = from_trace(epilogue)
    longer.bound_symbols = epilogue.bound_symbols[:-1]
    with tracectx(longer):
        inputs = [TensorProxy(f"{name}{i}", **form) for i, form in enumerate(forms)]
    longer.args = (*epilogue.args, *inputs)
    longer._siginfo = type(epilogue.siginfo())(epilogue.siginfo().name)
    longer._siginfo.args = [*epilogue.siginfo().args, *((proxy.name, None) for proxy in inputs)]
    return longer, inputs


def _live(symbols: list[Symbol]) -> set[int]:
    needed: set[str] = set()
    live = set()
    for position in reversed(range(len(symbols))):
        symbol = symbols[position]
        kept = {prims.OpTags.DONT_DCE, prims.OpTags.IN_PLACE} & set(symbol.sym.tags or ())
        if kept or any(proxy.name in needed for proxy in symbol.flat_proxy_outs):
            live.add(position)
            needed.update(proxy.name for proxy in symbol.flat_proxy_args)
    return live


def _intermediates(symbols: list[Symbol], draws: list[int], live: set[int]) -> list[int]:
    random: set[str] = set()
    returned = {proxy.name for proxy in symbols[-1].flat_proxy_args}
    found = []
    for position, symbol in enumerate(symbols):
        if position in draws or any(proxy.name in random for proxy in symbol.flat_proxy_args):
            random.update(proxy.name for proxy in symbol.flat_proxy_outs)
            is_hidden = isinstance(symbol.output, TensorProxy) and symbol.output.name not in returned
            if is_hidden and position in live and position not in draws:
                found.append(position)
    return spread(found)


class _Expose(Transform):  # type: ignore[misc]
    """Makes the function return (its outputs, the extra outputs, which trace this is)."""

    def __init__(self, exposure: Exposure) -> None:
        self.exposure = exposure
        self.traces: list[list[tuple[Site, int | None]]] = []

    @own_code()
    def transform_traces_pre_prologue(self, prologue: Any, trace: Any, epilogue: Any, **_: Any) -> Any:
        parts = list(flattened(trace.bound_symbols, self.exposure.decomposed))
        symbols = [symbol for symbol, _ in parts]
        sites = {position: site for position, (_, site) in enumerate(parts) if site}
        live = _live(symbols)
        wanted = chosen_draws(self.exposure, list(sites), [at for at in sites if at in live])
        wanted = [position for position in wanted if isinstance(symbols[position].output, TensorProxy)]
        if self.exposure.intermediates:
            wanted += _intermediates(symbols, list(sites), live)
        self.traces.append([(s, wanted.index(at) if at in wanted else None) for at, s in sites.items()])

        writes = any(prims.OpTags.IN_PLACE in (symbol.sym.tags or ()) for symbol in symbols)
        exposed, values = from_trace(trace), {}
        with tracectx(exposed):
            for position, symbol in enumerate(symbols[:-1]):
                exposed.bound_symbols.append(symbol)
                if position in wanted:
                    # A later op may overwrite the numbers, and what a checkpoint tags cannot be an output.
                    must_copy = writes or symbol.output.tags
                    values[position] = prims.clone(symbol.output) if must_copy else symbol.output
            extras = tuple(values[position] for position in wanted)
            (returned,) = symbols[-1].args
            prims.python_return(returned | {"output": (*returned["output"], *extras)})
        scalar = {"shape": (), "device": devices.cpu, "dtype": dtypes.float32}
        longer, received = with_more_inputs(epilogue, "exposed", [scalar] * len(extras))
        with tracectx(longer):
            prims.python_return((*epilogue.bound_symbols[-1].args, tuple(received), len(self.traces) - 1))
        return prologue, exposed, longer


def exposed(
    jitted: Any, exposure: Exposure
) -> tuple[Any, Callable[[Any], tuple[Any, list[ObservedDraw], int]]]:
    """A new jitted function, and how to split its result into outputs, draws and a count of extras."""
    transform = _Expose(exposure)

    def split(result: Any) -> tuple[Any, list[ObservedDraw], int]:
        outputs, extras, trace = result
        observed_draws = [
            (site, None if at is None else extras[at].detach()) for site, at in transform.traces[trace]
        ]
        return outputs, observed_draws, len(extras)

    return add_transform(jitted, transform=transform), split
