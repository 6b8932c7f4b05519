"""Makes tables and queries from a seed, and compares the answers.

    python generate.py FIRST_SEED SEEDS QUERIES_PER_SEED

Every query has one right answer. Values that are equal and are written differently, as 1.0 and
1.00, are made alike wherever a query may pick any one of them.
"""

import random
import sys
from dataclasses import dataclass, replace

from pair import Pair, ask

ZONES = ["UTC", "America/New_York", "Europe/Berlin", "Asia/Kolkata", "Australia/Lord_Howe"]
CLOCKS = [
    "2024-03-10 02:30:00", "2024-03-10 07:00:00", "2024-03-09 23:59:59.5", "2024-03-31 01:30:00",
    "2024-11-03 01:30:00", "2024-11-03 05:30:00", "2024-02-29 00:00:00", "2023-12-31 23:00:00",
    "1969-12-31 18:00:00.25",
]  # fmt: skip
LITERALS = {
    "int": ["0", "1", "2", "3", "5", "(-1)", "(-4)", "7"],
    "numeric": ["0.00", "1.50", "2.00", "(-0.25)", "19.99", "2.5", "0.125", "3.0"],
    "float8": [f"({it})::float8" for it in ("0", "0.5", "-1.25", "2", "2.5", "3")],
    "text": [
        "''",
        "'a'",
        "'b'",
        "'ab'",
        "'A b'",
        "'é'",
        "'a%'",
        "'a long text, which no view holds'",
    ],
    "bool": ["true", "false"],
    "date": [f"DATE '{clock[:10]}'" for clock in CLOCKS],
    "timestamp": [f"TIMESTAMP '{clock}'" for clock in CLOCKS],
    "timestamptz": [f"TIMESTAMPTZ '{clock}+00'" for clock in CLOCKS],
    "interval": [
        f"INTERVAL '{it}'" for it in ("1 day", "24 hours", "90 min", "1 mon", "-2 days 3h")
    ],
    "int[]": [f"'{it}'::int[]" for it in ("{}", "{1}", "{1,2}", "{2,NULL}", "{3,1,2}", "{1,1}")],
    "jsonb": [
        f"'{it}'::jsonb" for it in ('{"a": 1}', '{"a": 2, "b": [1, 2]}', "[1]", '"a"', "null", "{}")
    ],
}
COLUMNS = {
    "k": ("INT", "int"), "n": ("BIGINT", "int"), "m": ("SMALLINT", "int"),
    "d": ("DECIMAL(8,2)", "numeric"), "e": ("DECIMAL(6,3)", "numeric"), "f": ("FLOAT8", "float8"),
    "s": ("TEXT", "text"), "b": ("BOOLEAN", "bool"), "dt": ("DATE", "date"),
    "ts": ("TIMESTAMP", "timestamp"), "tz": ("TIMESTAMPTZ", "timestamptz"),
    "a": ("INT[]", "int[]"), "j": ("JSONB", "jsonb"),
}  # fmt: skip
TABLES = {"t1": 12, "t2": 7, "t3": 3}
TYPES = ["int"] * 6 + ["numeric"] * 3 + ["text"] * 2 + list(LITERALS)
COMPARISONS = ["=", "=", "<>", "<", "<=", ">", ">="]
NUMBERS = ["int", "numeric", "float8"]
TIMES = ["date", "timestamp", "timestamptz"]
# For each type, the forms that give it. A name in braces is an expression of that type.
FORMS = {
    "int": [
        "({int} + {int})", "({int} - {int})", "({int} % 5 * {int})", "({int} / nullif({int}, 0))",
        "({int} % nullif({int}, 0))", "abs({int})", "(- {int})", "{numeric}::int", "{float8}::int",
        "{bool}::int", "length({text})", "strpos({text}, {text})", "(({date} - {date}) % 9)",
        "cardinality({int[]})", "({int[]})[{int}]", "array_position({int[]}, {int}::int)",
        "({int}::text)::int",
    ],
    "numeric": [
        "({numeric} + {numeric})", "({numeric} - {int})", "({numeric} * {numeric})",
        "({int} * {numeric})", "({numeric} / nullif({numeric}, 0))",
        "({int} / nullif({numeric}, 0))", "({numeric} % nullif({numeric}, 0))",
        "round({numeric}, 1)", "round({numeric})", "trunc({numeric}, {int}::int % 3)",
        "floor({numeric})", "ceil({numeric})", "abs({numeric})", "sign({numeric})",
        "{numeric}::numeric(20,1)", "{int}::numeric", "{float8}::numeric",
        "extract(hour FROM {timestamptz})", "extract(second FROM {timestamp})",
        "extract(month FROM {date})", "extract(dow FROM {timestamptz})",
        "extract(day FROM {interval})", "(extract(epoch FROM {interval}) % 1000)",
    ],
    "float8": [
        "({float8} + {float8})", "({float8} * {int} + 0)", "({float8} / 4)", "round({float8} + 8)",
        "{int}::float8", "abs({float8})", "floor({float8})", "date_part('day', {timestamptz})",
    ],
    "text": [
        "({text} || {text})", "({text} || {int})", "upper({text})", "left({text}, 2)",
        "substr({text}, {int}::int, 2)", "replace({text}, 'a', {text})", "{int}::text",
        "{numeric}::text", "{timestamptz}::text", "{date}::text", "{interval}::text",
        "{bool}::text", "{int[]}::text", "concat({text}, {numeric}, {bool})",
        "to_char({timestamptz}, 'YYYY-MM-DD HH24:MI')", "({jsonb} ->> 'a')",
        "jsonb_typeof({jsonb})", "array_to_string({int[]}, ',')",
        "regexp_replace({text}, '[ab]', '<\\&>', 'g')",
    ],
    "bool": [
        "({bool} AND {bool})", "({bool} OR {bool})", "({bool} AND {bool})", "({bool} OR {bool})",
        "(NOT {bool})", "({bool} IS NOT TRUE)", "({text} LIKE 'a%')", "({text} NOT LIKE {text})",
        "({text} ~ '^a|b$')", "({int} = ANY ({int[]}))", "({int} <> ALL ({int[]}))",
        "({int} < ALL ({int[]}))", "({int[]} @> {int[]})", "({int[]} && {int[]})",
        "({jsonb} ? 'a')", "({jsonb} @> {jsonb})", "(({int}, {text}) > ({int}, {text}))",
        "(({int}, {numeric}) = ({int}, {int}))",
    ],
    "date": [
        "({date} + {int}::int)", "{timestamptz}::date", "{timestamp}::date",
        "({timestamptz} AT TIME ZONE {zone})::date",
    ],
    "timestamp": [
        "({timestamptz} AT TIME ZONE {zone})", "({timestamp} + {interval})",
        "({date} - {interval})", "date_trunc('day', {timestamp})",
        "date_trunc('week', {timestamp})", "{timestamptz}::timestamp",
    ],
    "timestamptz": [
        "({timestamp} AT TIME ZONE {zone})", "({timestamptz} + {interval})", "{date}::timestamptz",
        "date_trunc('day', {timestamptz})", "date_trunc('month', {timestamptz}, {zone})",
        "date_trunc('hour', {timestamptz})", "{timestamp}::timestamptz",
    ],
    "interval": [
        "({timestamptz} - {timestamptz})", "({interval} + {interval})",
        "({interval} * ({int} % 3))", "({interval} / 4)", "age({timestamp}, {timestamp})",
        "(- {interval})",
    ],
    "int[]": [
        "ARRAY[{int}::int, {int}::int]", "({int[]} || {int}::int)", "({int[]})[1:2]",
        "array_remove({int[]}, {int}::int)",
    ],
    "jsonb": [
        "({jsonb} -> 'a')", "({jsonb} || {jsonb})", "to_jsonb({int})",
        "jsonb_build_object('a', {int})", "({jsonb} #> '{{b,0}}')",
    ],
}  # fmt: skip


def settled(expr, kind):
    """The same for all values that are equal."""
    forms = {
        "numeric": "round({}, 3)",
        "interval": "justify_interval(extract(epoch FROM {}) % 1000000000 * INTERVAL '1s')",
        "float8": "({} + 0)",
    }
    return forms.get(kind, "{}").format(expr)


@dataclass(frozen=True)
class Scope:
    columns: tuple = ()
    outer: tuple = ()
    # How much deeper subqueries may nest.
    room: int = 2

    def inner(self):
        return Scope((), self.columns + self.outer, self.room - 1)


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.names = 0
        self.defined = []

    def chance(self, share):
        return self.random.random() < share

    def name(self):
        self.names += 1
        return f"r{self.names}"

    def rows(self, table, ids):
        def cell(kind):
            return "NULL" if self.chance(0.2) else self.pick(LITERALS[kind])

        rows = (", ".join([str(id), *(cell(kind) for _, kind in COLUMNS.values())]) for id in ids)
        return f"INSERT INTO {table} VALUES " + ", ".join(f"({row})" for row in rows)

    def leaf(self, kind, scope):
        columns = scope.outer if self.chance(0.25) or not scope.columns else scope.columns
        fitting = [name for name, own in columns if own == kind]
        if fitting and self.chance(0.8):
            return self.pick(fitting)
        literal = f"NULL::{kind}" if self.chance(0.07) else self.pick(LITERALS[kind])
        return f"{literal}::text" if kind == "text" else literal

    def expr(self, kind, scope, depth=2):
        if depth <= 0 or self.chance(0.1 if kind == "bool" else 0.35):
            return self.leaf(kind, scope)

        def part(own):
            return self.expr(own, scope, depth - 1)

        roll = self.random.random()
        if roll < 0.1 and scope.room > 0:
            return self.scalar(kind, scope.inner())
        if kind == "bool" and roll < 0.7:
            return self.test(scope, part)
        other = "int" if kind == "numeric" and self.chance(0.3) else kind
        if roll > 0.82:
            return self.pick([
                lambda: f"CASE WHEN {part('bool')} THEN {part(kind)} ELSE {part(other)} END",
                lambda: f"CASE {part('int')} WHEN {part('int')} THEN {part(kind)} END",
                lambda: f"coalesce({part(kind)}, {part(other)})",
                lambda: f"nullif({part(kind)}, {part(other)})",
                lambda: f"{self.pick(['greatest', 'least'])}({part(kind)}, {part(other)})",
            ])()  # fmt: skip
        pieces = (
            self.pick(FORMS[kind])
            .replace("{{", "\0")
            .replace("}}", "\1")
            .replace("}", "{")
            .split("{")
        )
        pieces[1::2] = [
            f"'{self.pick(ZONES)}'" if own == "zone" else f"({part(own)})" for own in pieces[1::2]
        ]
        return "".join(pieces).replace("\0", "{").replace("\1", "}")

    def test(self, scope, part):
        kind = self.pick(TYPES)
        family = NUMBERS if kind in NUMBERS else TIMES if kind in TIMES else [kind]
        other = self.pick(family) if self.chance(0.25) else kind
        left, maybe_not, op = part(kind), self.pick(["", "NOT "]), self.pick(COMPARISONS)
        if scope.room > 0 and self.chance(0.3):
            inner, pair = scope.inner(), f"({left}, {part('int')})"
            return self.pick([
                lambda: f"({maybe_not}EXISTS ({self.query([other], inner)}))",
                lambda: f"({left} {maybe_not}IN ({self.query([other], inner)}))",
                lambda: f"({left} {op} {self.pick(['ANY', 'ALL'])} ({self.query([other], inner)}))",
                lambda: f"({pair} {maybe_not}IN ({self.query([other, 'int'], inner)}))",
            ])()  # fmt: skip
        listed = (
            self.expr(other, Scope() if self.chance(0.8) else scope, 0)
            for _ in range(self.random.randint(1, 5))
        )
        return self.pick([
            *[lambda: f"({left} {op} {part(other)})"] * 4,
            lambda: f"({left} IS {maybe_not}NULL)",
            lambda: f"({left} IS {maybe_not}DISTINCT FROM {part(other)})",
            lambda: f"({left} {maybe_not}BETWEEN {part(other)} AND {part(other)})",
            lambda: f"({left} {maybe_not}IN ({', '.join(listed)}))",
        ])()  # fmt: skip

    def scalar(self, kind, scope):
        if kind == "int[]" and self.chance(0.5):
            query = self.query(["int"], scope)
            return f"ARRAY(SELECT c1::int FROM ({query}) {self.name()} ORDER BY 1)"
        if self.chance(0.6):
            source, scope = self.source(scope)
            return f"(SELECT {self.aggregate(kind, scope)} FROM {source}{self.where(scope)})"
        return f"({self.query([kind], scope, is_single=True)})"

    def aggregate(self, kind, scope, over=""):
        # An aggregate of outer columns alone would be the outer query's.
        scope = Scope(scope.columns, (), 0)

        def part(own):
            return self.expr(own, scope, 1)

        def alike(own):
            return settled(part(own), own)

        distinct = "DISTINCT " if not over and self.chance(0.25) else ""
        after = (f" FILTER (WHERE {part('bool')})" if self.chance(0.15) else "") + over
        extreme, any_kind = self.pick(["min", "max"]), self.pick(TYPES)
        forms = {
            "int": [
                lambda: f"count(*){after}",
                lambda: f"count({distinct}{part(any_kind)}){after}",
                lambda: f"sum({distinct}{part('int')}::int){after}",
            ],
            "numeric": [
                lambda: f"{self.pick(['sum', 'avg'])}({part('numeric')}){after}",
                lambda: f"avg({distinct}{part('int')}){after}",
                lambda: f"sum({distinct}{alike('numeric')}){after}",
                lambda: f"(sum({part('int')}::bigint){after} / 2)",
                lambda: f"round(var_samp({part('numeric')}){after}, 6)",
            ],
            "float8": [lambda: f"(sum({part('float8')}){after} + 0)"],
            "bool": [lambda: f"{self.pick(['bool_and', 'bool_or'])}({part('bool')}){after}"],
            "interval": [lambda: f"sum({part('interval')}){after}"],
            "jsonb": [lambda: f"to_jsonb(count(*){after})"],
        }.get(kind, [])
        if kind not in ("bool", "jsonb"):
            forms.append(lambda: f"{extreme}({alike(kind)}){after}")
        if not over:
            value = alike("int" if kind == "int[]" else kind)
            forms.append(
                lambda: (
                    f"percentile_disc(0.5) WITHIN GROUP (ORDER BY {alike(kind)})"
                    if kind != "int[]"
                    else f"array_agg({distinct}{value}::int ORDER BY {value}::int DESC){after}"
                )
            )
            if kind == "text":
                forms.append(lambda: f"string_agg({distinct}{value}, ',' ORDER BY {value}){after}")
        return self.pick(forms)()

    def window(self, kind, scope):
        plain = replace(scope, room=0)
        partition = (
            f"PARTITION BY {self.leaf(self.pick(TYPES), plain)} " if self.chance(0.6) else ""
        )
        key = self.expr(own := self.pick(TYPES), plain, 1)
        order = f"ORDER BY {key}{self.direction()}"
        if kind == "int" and self.chance(0.3):
            return f"{self.pick(['rank', 'dense_rank'])}() OVER ({partition}{order})"
        if self.chance(0.4):
            # A frame of rows needs an order with no ties.
            ids = [name for name, _ in scope.columns if name.endswith(".id")]
            if ids and len(ids) == len({name.split(".")[0] for name, _ in scope.columns}):
                spec = f"{partition}{order}, {', '.join(ids)}"
                frame = self.pick(
                    [
                        "1 PRECEDING AND CURRENT ROW",
                        "CURRENT ROW AND 2 FOLLOWING",
                        "2 PRECEDING AND 1 PRECEDING",
                        "UNBOUNDED PRECEDING AND 1 FOLLOWING",
                    ]
                )
                value, default = self.expr(kind, plain, 1), self.leaf(kind, plain)
                shift, end = self.pick(["lag", "lead"]), self.pick(["first", "last"])
                return self.pick([
                    lambda: f"{shift}({value}, {self.pick('012')}, {default}) OVER ({spec})",
                    lambda: f"{end}_value({value}) OVER ({spec} ROWS BETWEEN {frame})",
                    lambda: self.aggregate(kind, scope, f" OVER ({spec} ROWS BETWEEN {frame})"),
                ])()  # fmt: skip
        frames = [
            "",
            order,
            f"{order} GROUPS BETWEEN 1 PRECEDING AND CURRENT ROW",
            f"{order} RANGE BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING",
        ]
        if own == "int":
            frames += [f"{order} RANGE BETWEEN 2 PRECEDING AND 1 FOLLOWING"] * 2
        return self.aggregate(kind, scope, f" OVER ({partition}{self.pick(frames)})")

    def direction(self):
        return self.pick(["", "", " DESC", " NULLS FIRST", " DESC NULLS LAST"])

    def item(self, scope, siblings=()):
        """An item of FROM, and its columns."""
        name, roll = self.name(), self.random.random()
        seen = Scope((), siblings + scope.outer, scope.room - 1)
        kinds = ["int", *(self.pick(TYPES) for _ in range(self.random.randint(1, 2)))]
        if roll < 0.08 and self.defined:
            defined, kinds = self.pick(self.defined)
            text = f"{defined} {name}"
        elif roll < 0.25 and scope.room > 0:
            text = f"{'LATERAL ' if siblings else ''}({self.query(kinds, seen)}) {name}"
        elif roll < 0.3:
            rows = (
                ", ".join(self.leaf(kind, replace(seen, outer=scope.outer)) for kind in kinds)
                for _ in range(3)
            )
            names = ", ".join(f"c{n + 1}" for n in range(len(kinds)))
            text = f"(VALUES {', '.join(f'({row})' for row in rows)}) {name} ({names})"
        elif roll < 0.36:
            call = self.pick(
                [
                    f"unnest({self.leaf('int[]', seen)})",
                    f"generate_series(1, {self.leaf('int', seen)} % 4)",
                ]
            )
            text, kinds = f"{call} WITH ORDINALITY {name} (c1, c2)", ["int", "int"]
        else:
            columns = [("id", "int"), *((column, kind) for column, (_, kind) in COLUMNS.items())]
            return f"{self.pick(list(TABLES))} {name}", tuple(
                (f"{name}.{column}", kind) for column, kind in columns
            )
        return text, tuple((f"{name}.c{n + 1}", kind) for n, kind in enumerate(kinds))

    def source(self, scope):
        text, columns = self.item(scope)
        for _ in range(self.pick([0, 0, 1, 1, 2] if scope.room == 2 else [0, 0, 0, 1])):
            join = self.pick(["JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])
            other, more = self.item(
                scope, columns if join in ("JOIN", "LEFT JOIN") and self.chance(0.6) else ()
            )
            kind = self.pick([kind for _, kind in more if any(kind == own for _, own in columns)])
            equal = " = ".join(
                self.pick([name for name, own in side if own == kind]) for side in (columns, more)
            )
            columns += more
            rest = self.expr(
                "bool", Scope(columns, scope.outer, 0 if join == "FULL JOIN" else scope.room), 2
            )
            text += f" {join} {other} ON " + self.pick(
                [equal, equal, f"{equal} AND {rest}", equal if join == "FULL JOIN" else rest]
            )
        return text, replace(scope, columns=columns)

    def where(self, scope):
        terms = [self.expr("bool", scope, 3) for _ in range(self.pick([0, 0, 1, 1]))]
        sides = [
            [name for name, kind in side if kind == "int"] for side in (scope.columns, scope.outer)
        ]
        if all(sides) and self.chance(0.6):
            terms.append(f" {self.pick(['=', '=', '=', '<', '<>'])} ".join(map(self.pick, sides)))
        return " WHERE " + " AND ".join(terms) if terms else ""

    def select(self, kinds, scope):
        source, scope = self.source(scope)
        tail, roll = self.where(scope), self.random.random()
        if roll < 0.25:
            own = Scope(scope.columns, (), 0)
            key_kinds = [self.pick(kinds + TYPES[:3]) for _ in range(self.random.randint(0, 2))]
            # PostgreSQL 15 gives no NULL for a key of a grouping set that it finds to be constant.
            form = self.pick(["{}", "{}", "{}", "ROLLUP ({})", "CUBE ({})"])
            depth = 1 if form == "{}" else 0
            keys = {settled(self.expr(kind, own, depth), kind): kind for kind in key_kinds}
            keys = [it for it in keys.items() if any(name in it[0] for name, _ in scope.columns)]
            if keys:
                tail += " GROUP BY " + form.format(", ".join(key for key, _ in keys))
            if not keys or self.chance(0.3):
                tail += f" HAVING count(*) {self.pick(['>= 0', '> 1', '< 3'])}"
            fitting = [[key for key, own in keys if own == kind] for kind in kinds]
            values = [
                self.pick(keys) if keys and self.chance(0.7) else self.aggregate(kind, scope)
                for kind, keys in zip(kinds, fitting, strict=True)
            ]
        else:
            values = [
                self.window(kind, scope)
                if roll < 0.4 and self.chance(0.6)
                else self.expr(kind, scope)
                for kind in kinds
            ]
        return values, f" FROM {source}{tail}"

    def query(self, kinds, scope, is_single=False):
        is_limited, roll = is_single or self.chance(0.15), self.random.random()

        def branch(is_compared, start=""):
            values, rest = self.select(kinds, scope)
            values = [
                settled(value, kind) if is_compared else value
                for value, kind in zip(values, kinds, strict=True)
            ]
            items = ", ".join(f"{value} AS c{n + 1}" for n, value in enumerate(values))
            return f"SELECT {start}{items}{rest}"

        order = " ORDER BY " + ", ".join(f"c{n + 1}{self.direction()}" for n in range(len(kinds)))
        if roll < 0.12:
            op = self.pick(
                ["UNION", "UNION ALL", "INTERSECT", "INTERSECT ALL", "EXCEPT", "EXCEPT ALL"]
            )
            text = f"{branch(True)} {op} {branch(True)}"
        elif roll < 0.22:
            text = branch(True, "DISTINCT ")
        elif roll < 0.26:
            text = branch(True, "DISTINCT ON (c1) ") + ("" if is_limited else order)
        elif is_limited or roll > 0.4:
            text = branch(is_limited)
        else:
            text = branch(True) + order
        has_sets = ("ROLLUP" in text or "CUBE" in text) and "DISTINCT ON" not in text
        if has_sets and (is_limited or text.endswith(order)):
            # PostgreSQL 15 does not sort by a key of a grouping set that it finds to be constant.
            rows = text.removesuffix(order)
            is_sorted, text = rows != text, f"WITH g AS MATERIALIZED ({rows}) SELECT * FROM g"
            text += order if is_sorted else ""
        if is_limited:
            text += (
                f"{order} LIMIT {1 if is_single else self.pick('0135')} OFFSET {self.pick('0012')}"
            )
        return text

    def statement(self):
        self.names, self.defined, start = 0, [], ""
        if self.chance(0.1):
            kinds = ["int", self.pick(TYPES)]
            start = f"WITH w AS ({self.query(kinds, Scope(room=1))}) "
            self.defined = [("w", kinds)] * 3
        return start + self.query(
            [self.pick(TYPES) for _ in range(self.random.randint(1, 3))], Scope()
        )


def load(pair, generator):
    """Some rows are in segments, and some in memory. Some have replaced others."""
    columns = ", ".join(f"{name} {declared}" for name, (declared, _) in COLUMNS.items())
    for table, rows in TABLES.items():
        pair.run(f"DROP TABLE IF EXISTS {table}")
        pair.run(f"CREATE TABLE {table} (id INT PRIMARY KEY, {columns})")
        pair.run(generator.rows(table, range(rows * 2 // 3)))
        pair.ours.execute(f"FLUSH TABLE {table}")
        pair.run(f"DELETE FROM {table} WHERE id = 1")
        pair.run(generator.rows(table, [1, *range(rows * 2 // 3, rows)]))


def compare(pair, seed, count):
    """Gives the differences among so many queries that PostgreSQL answers."""
    generator, differences = Generator(seed), []
    load(pair, generator)
    pair.run(f"SET TIME ZONE '{ZONES[seed % len(ZONES)]}'")
    passed_over, allowed = 0, 20 + count // 4
    while count:
        sql = generator.statement()
        # Whether an expression fails can depend on the rows that a plan computes it for.
        is_short = len(sql) <= generator.pick([400, 500, 600, 2500])
        if not is_short or (expected := ask(pair.reference, sql)).state:
            passed_over += is_short
            assert passed_over < allowed, "PostgreSQL refuses too many"
            continue
        count -= 1
        if difference := pair.difference(sql, expected):
            differences.append(f"seed {seed}: {difference}")
    pair.run("SET TIME ZONE 'UTC'")
    return differences


if __name__ == "__main__":
    first, seeds, count = map(int, sys.argv[1:])
    pair, total = Pair(), 0
    for seed in range(first, first + seeds):
        for difference in compare(pair, seed, count):
            total += 1
            print(difference, flush=True)
    print(f"{total} of {seeds * count} queries differ")
    sys.exit(total > 0)
