"""Text to SQL. A query that SQLite refuses is taken back, and the model tries another.

python examples/typed/text_to_sql.py
"""

import sqlite3

import pyaici
import pyaici.server as aici

SCHEMA = "CREATE TABLE orders (id INTEGER, customer TEXT, total REAL);"
ROWS = [(1, "Ada", 30.0), (2, "Bo", 12.5), (3, "Ada", 7.5)]


@pyaici.program(max_tokens=400, seed=0)
async def query(question: str) -> tuple[str, list[list[object]]]:
    await aici.turn(f"{SCHEMA}\n\nWrite one SQLite query: {question}")
    await aici.FixedTokens("```sql\nSELECT")
    start, errors = aici.Label(), []
    for attempt in range(8):
        rest = await aici.gen_text(
            stop_at=[";", "`"], keep_stop=False, max_tokens=40, temperature=0.6 * (attempt > 0)
        )
        # The sandbox has no files, so the client runs it. The KV cache waits meanwhile.
        outcome = await aici.ask("SELECT" + rest)
        if "rows" in outcome:
            return "SELECT" + rest, outcome["rows"]
        errors.append(outcome["error"])
        await aici.FixedTokens("", following=start)
    raise ValueError(f"SQLite refused every query: {errors}")


def execute(sql: str) -> dict[str, object]:
    database = sqlite3.connect(":memory:")
    database.execute(SCHEMA)
    database.executemany("INSERT INTO orders VALUES (?, ?, ?)", ROWS)
    database.execute("PRAGMA query_only = ON")
    try:
        return {"rows": database.execute(sql).fetchmany(100)}
    except sqlite3.Error as error:
        return {"error": str(error)}


if __name__ == "__main__":
    sql, rows = query.options(on_ask=execute).run("What is the sum of total in orders?")
    print(" ".join(sql.split()))
    print(rows)
