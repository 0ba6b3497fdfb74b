package client_test

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"sync"
	"testing"
	"time"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

func spanCount(t *testing.T, p *client.Profile) (total int) {
	t.Helper()
	summary, err := p.Summary(Context(t), client.SummaryOptions{})
	Must(t, err)
	for _, s := range summary.Spans {
		total += s.Count
	}
	return total
}

func TestSpansOfSeveralGoroutinesReachATraceOnAnotherNode(t *testing.T) {
	cluster := Start(t, 2, daemon.Config{})
	d := cluster.Connect(1)
	p := startProfile(t, cluster.Connect(0), client.ProfileOptions{All: true})
	var workers sync.WaitGroup
	for i := range 4 {
		workers.Go(func() {
			row := d.Row(fmt.Sprint("worker ", i))
			defer row.Start("outer").End(slog.Int("worker", i), slog.Float64("loss", math.NaN()), slog.Any("error", errors.New("full")))
			for range 100 {
				row.Start("inner").End()
			}
		})
	}
	workers.Wait()

	dumped, err := p.Dump(Context(t), t.TempDir(), client.DumpOptions{})
	Must(t, err)
	events := readTrace(t, dumped.Files[0])
	if len(events["X outer"]) != 4 || len(events["X inner"]) != 400 {
		t.Fatal(len(events["X outer"]), len(events["X inner"]))
	}
	outer, process := events["X outer"][2], events["M process_name"][2]
	if fmt.Sprint(outer.Args) != "map[error:full loss:NaN worker:2]" {
		t.Error(outer)
	}
	if outer.Pid != process.Pid || process.Args["name"] != fmt.Sprintf("client.test (pid %d) on n1", os.Getpid()) {
		t.Error(outer, process)
	}
}

func TestSpansOutliveADaemonAndItsConnection(t *testing.T) {
	cluster := Start(t, 1, daemon.Config{RestartWait: time.Minute})
	d := cluster.Connect(0)
	row := d.Row("main")
	if allocations := testing.AllocsPerRun(100, func() { row.Start("unwanted").End(slog.Int("step", 1)) }); allocations > 0 || d.Recording() {
		t.Errorf("with no recording, a span takes %v allocations", allocations)
	}

	across := row.Start("across the restart")
	cluster.Daemons[0].Drain(Context(t))
	cluster.Revive(0)
	Await(t, "the client to return", func() bool {
		_, err := d.Status(Context(t), "")
		return err == nil
	})
	p := startProfile(t, d, client.ProfileOptions{})
	across.End()
	if count := spanCount(t, p); count != 1 || !d.Recording() {
		t.Error(count, d.Recording())
	}

	Must(t, d.Close())
	row.Start("after the end").End()
	if d.Recording() {
		t.Error("a closed connection says that it is recorded")
	}
}
