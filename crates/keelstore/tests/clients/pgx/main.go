// Drives pgx's pool with its default settings. PostgreSQL's variables name the server.
package main

import (
	"context"
	"log"
	"reflect"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

type sale struct {
	ID   int64
	Tags []string
	Doc  map[string]any
	Took time.Duration
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return value
}

func expect(got, wanted any) {
	if !reflect.DeepEqual(got, wanted) {
		log.Panicf("got %#v, wanted %#v", got, wanted)
	}
}

func ids(rows pgx.Rows, err error) []int64 {
	return must(pgx.CollectRows(must(rows, err), pgx.RowTo[int64]))
}

func main() {
	ctx := context.Background()
	pool := must(pgxpool.New(ctx, ""))
	defer pool.Close()
	must(0, pool.Ping(ctx))
	must(pool.Exec(ctx, "CREATE TABLE sales (id BIGSERIAL PRIMARY KEY, tags TEXT[], doc JSONB, took INTERVAL)"))

	var copied [][]any
	for n := 1; n <= 5; n++ {
		copied = append(copied, []any{[]string{"a", "b c"}, map[string]any{"n": n}, time.Duration(n) * time.Hour})
	}
	columns := []string{"tags", "doc", "took"}
	expect(must(pool.CopyFrom(ctx, pgx.Identifier{"public", "sales"}, columns, pgx.CopyFromRows(copied))), int64(5))
	rows := must(pool.Query(ctx, "SELECT * FROM sales WHERE id = $1", 2))
	expect(must(pgx.CollectOneRow(rows, pgx.RowToStructByName[sale])),
		sale{2, []string{"a", "b c"}, map[string]any{"n": 2.0}, 2 * time.Hour})

	expect(ids(pool.Query(ctx, "SELECT id FROM sales ORDER BY id LIMIT $1", 2)), []int64{1, 2})
	expect(ids(pool.Query(ctx, "SELECT id FROM sales WHERE id = ANY($1) ORDER BY id", []int64{5, 3, 9})), []int64{3, 5})
	expect(ids(pool.Query(ctx, "SELECT id FROM sales WHERE doc @> $1", map[string]any{"n": 4})), []int64{4})
	expect(ids(pool.Query(ctx, "SELECT id FROM sales WHERE took > $1", 270*time.Minute)), []int64{5})

	batch := &pgx.Batch{}
	batch.Queue("INSERT INTO sales (took) VALUES ($1) RETURNING id", time.Second)
	batch.Queue("DELETE FROM sales WHERE id < $1", 3)
	results := pool.SendBatch(ctx, batch)
	expect(ids(results.Query()), []int64{6})
	expect(must(results.Exec()).RowsAffected(), int64(2))
	must(0, results.Close())

	tx := must(pool.Begin(ctx))
	must(tx.Exec(ctx, "DECLARE rest CURSOR FOR SELECT id FROM sales WHERE id > $1 ORDER BY id", 3))
	expect(ids(tx.Query(ctx, "FETCH 2 FROM rest")), []int64{4, 5})
	expect(ids(tx.Query(ctx, "FETCH 2 FROM rest")), []int64{6})
	must(0, tx.Commit(ctx))
	must(pool.Exec(ctx, "DROP TABLE sales"))
}
