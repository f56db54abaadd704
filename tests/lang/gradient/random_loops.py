"""Random programs with loops, whose values stay small and smooth."""

from random import Random

HEADER = (
    "def f(double(B, T) x, double(B, T) u, double(B) s, double(T, T) L, double(B, B) W, int32(B, T) at,"
    " double(B, T) m, double(B, B) q)"
)
_START = """h(b) = s(b)  g(b) = 0.5 * s(b)  y(b, i) = u(b, i)  z(b, i) = 0.5 * x(b, i)
p(b, j) = W(b, j)  n(b) = at(b, 0)"""
_LOOPS = ["0:T", "0:T", "0:T", "1:T", "0:T - 1", "2:4", "T:2"]
_INNER = ["0:{t}", "{t}:T", "{t}:min({t} + 2, T)", "max({t} - 2, 0):{t} + 1", "0:T", "3:3"]


def random_loops(random: Random) -> str:
    def place(loops):
        t = random.choice(loops)
        return random.choice([t, t, t, t, t, f"T - 1 - {t}", f"{t} / 2"])

    def operand(loops):
        if not loops:
            return random.choice(["h(b)", "g(b)", "y(b, 1)", "z(b, T - 1)"])
        t, tensor = random.choice(loops), random.choice("xuyyzzm")
        return random.choice(
            [
                *("h(b)", "g(b)", "s(b)", "p(b, 0)", "pad(h(b - 1), 0.3)", f"0.1 * {t}"),
                *[f"{tensor}(b, {place(loops)})"] * 3,
                *[f"pad({tensor}(b, {t} + {random.choice([-9, -2, -1, -1, 1, 2])}), s(b))"] * 3,
                f"({t} > 0 ? {tensor}(b, {t} - 1) : g(b))",
                f"pad({tensor}(b + 1, {t} - 1), 0)",
                f"{tensor}(b, at(b, {t}))",
                f"{tensor}(b, n(b))",
                f"{tensor}(b, 0)",
                f"L({t}, {random.choice(loops)})",
            ]
        )

    def value(loops, avoid=()):
        while True:
            text = random.choice(["sin({} + {})", "cos({}) * sin({})", "0.5 * {} - 0.4 * {}"])
            text = text.format(operand(loops), operand(loops))
            if not any(each in text for each in avoid):
                return text

    def statement(loops):
        state, series, t = random.choice("hg"), random.choice("yyzzm"), random.choice(loops or ["1"])
        own = f"{series}(b, {place(loops or ['1'])})"
        ragged = random.choice([f"0:{t}", f"{t} + 1:T", f"0:{t} + 1", f"0:at(b, {t})"])
        matrix = random.choice("pq")
        return random.choice(
            [
                *[f"{state}(b) = {value(loops, ['h(b - 1)'])}"] * 3,
                *[f"{own} = {value(loops, [f'pad({series}(' if loops else f'{series}('])}"] * 3,
                f"v(b) = {value(loops)} where b in 0:B  {own} {random.choice(['=', '+='])} v(b)",
                "v(b) = h(b)  h(b) = g(b)  g(b) = v(b)",
                f"v(b) +=! 0.3 * L({t}, k) * {series}(b, k) where k in {ragged}  {own} = sin(v(b))",
                f"v(b) = sin(h(b) + {own})  {series}(b, k) += 0.2 * v(b) * L(k, {t}) where k in {ragged}",
                f"v(b) +=! W(b, j) * {state}(j)  {state}(b) = sin(v(b) + x(b, {t}))",
                f"v(b) {random.choice(['max', 'min', '*'])}=! W(b, j) + sin(x(j, {t}) + g(j))  h(b) = sin(v(b))",
                f"v(b) = {value(loops)} where b in 0:B  {series}(b, at(b, {t})) += 0.3 * v(b)",
                f"n(b) = (n(b) + at(b, {t})) % T",
                f"{matrix}(b, j) = sin({matrix}(b, j) * W(b, j) + x(j, {t}))  g(b) +=! {matrix}(b, j) * u(j, {t})",
                f"{state}(b) = {value(loops, ['h(b - 1)'])} where b in 0:1",
            ]
        )

    def block(loops):
        parts = []
        for _ in range(random.randint(1, 3)):
            if len(loops) < 2 and random.random() < (0.2 if loops else 0.8):
                steps = random.choice(_INNER).format(t=loops[0]) if loops else random.choice(_LOOPS)
                steps, index = random.choice([steps, steps, f"reversed({steps})"]), "tr"[len(loops)]
                parts.append(f"for {index} in {steps} {{\n{block([*loops, index])}\n}}")
            else:
                parts.append(statement(loops))
        return "\n".join(parts)

    body = ""
    while "for" not in body:
        body = block([])
    updated = [name for name in "mq" if f"\n{name}(b" in body or f"  {name}(b" in body or body.startswith(name)]
    results = [*random.sample("hgyzp", random.randint(1, 4)), *updated]
    return f"{HEADER} -> ({', '.join(results)}) {{\n{_START}\n{body}\n}}"
