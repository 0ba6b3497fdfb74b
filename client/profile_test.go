package client_test

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

func exchange(t *testing.T, g []*client.Group, times, size int) {
	t.Helper()
	ctx, tensor := Context(t), client.Tensor{Data: Noise(size, 1)}
	for range times {
		sending := g[0].Isend(ctx, 1, 0, tensor)
		_, err := g[1].Recv(ctx, 0, 0)
		Must(t, err)
		_, err = sending.Wait()
		Must(t, err)
	}
}

func startProfile(t *testing.T, d *client.Daemon, options client.ProfileOptions) *client.Profile {
	t.Helper()
	p, _, err := d.StartProfile(Context(t), options)
	Must(t, err)
	return p
}

func sends(t *testing.T, p *client.Profile) int {
	t.Helper()
	summary, err := p.Summary(Context(t), client.SummaryOptions{})
	Must(t, err)
	for _, o := range summary.Operations {
		if o.Operation == "send" {
			return o.Count
		}
	}
	return 0
}

type traceEvent struct {
	Ph, Name string
	Pid, ID  int
	Ts, Dur  float64
	Args     map[string]any
}

func readTrace(t *testing.T, path string) map[string][]traceEvent {
	t.Helper()
	var trace struct{ TraceEvents []traceEvent }
	text, err := os.ReadFile(path)
	Must(t, err)
	Must(t, json.Unmarshal(text, &trace))
	events := map[string][]traceEvent{}
	for _, e := range trace.TraceEvents {
		events[e.Ph+" "+e.Name] = append(events[e.Ph+" "+e.Name], e)
	}
	return events
}

func TestATraceFromAThirdNodeHasEveryChunkOnOneClock(t *testing.T) {
	cluster := Start(t, 3, daemon.Config{Links: 2})
	g := cluster.Group("job", 1, 2)
	p := startProfile(t, cluster.Connect(0), client.ProfileOptions{Nodes: []string{"n1", "n2"}})
	exchange(t, g, 3, 8<<20)
	dumped, err := p.Dump(Context(t), filepath.Join(t.TempDir(), "new", "folder"), client.DumpOptions{})
	Must(t, err)
	events := readTrace(t, dumped.Files[0])
	// The daemons started at different times, so their own clocks are milliseconds apart.
	slack := 1e6 * (dumped.Nodes[0].ClockErrorSeconds + dumped.Nodes[1].ClockErrorSeconds)
	for i, send := range events["X send"] {
		recv := events["X recv"][i]
		if recv.Ts+recv.Dur > send.Ts+send.Dur+slack || recv.Ts+recv.Dur < send.Ts-slack || recv.Pid == send.Pid {
			t.Errorf("%+v does not end within %+v, give or take %v µs", recv, send, slack)
		}
	}
	bytes := map[int]float64{}
	for _, e := range slices.Concat(events["X chunk"], events["X resent chunk"]) {
		bytes[e.Pid] += e.Args["bytes"].(float64)
	}
	if len(events["X send"]) != 3 || len(events["s message"]) != 3 || len(events["f message"]) != 3 || len(events["f chunk"]) == 0 ||
		bytes[events["X send"][0].Pid] < 16<<20 || bytes[events["X recv"][0].Pid] < 24<<20 || len(events["C queue: rank 0 of job"]) != 6 {
		t.Fatalf("chunks of %v bytes, and %v", bytes, events)
	}
}

func TestCallersDoNotSpoilEachOthersRecordings(t *testing.T) {
	cluster, ctx := Start(t, 2, daemon.Config{}), Context(t)
	g, all := cluster.Group("job", 0, 1), client.ProfileOptions{All: true}
	first := startProfile(t, cluster.Connect(0), all)
	exchange(t, g, 1, 8)
	second, third := startProfile(t, cluster.Connect(1), all), startProfile(t, cluster.Connect(0), all)
	exchange(t, g, 2, 8)
	_, err := second.Pause(ctx)
	Must(t, err)
	Must(t, third.Discard(ctx))
	exchange(t, g, 4, 8)
	_, err = second.Resume(ctx)
	Must(t, err)
	_, err = first.Stop(ctx)
	Must(t, err)
	exchange(t, g, 8, 8)
	if a, b := sends(t, first), sends(t, second); a != 1+2+4 || b != 2+8 {
		t.Fatalf("they hold %d and %d sends", a, b)
	}
	_, err = first.Resume(ctx)
	Fails(t, err, client.ErrInvalid, "stopped for good")
	_, err = third.Stop(ctx)
	Fails(t, err, client.ErrInvalid, "discarded")
}

func TestOnlyANamedRecordingOutlivesItsConnectionAndThatStopsByItself(t *testing.T) {
	cluster, ctx := Start(t, 2, daemon.Config{}), Context(t)
	d, named := cluster.Connect(0), client.ProfileOptions{All: true, Name: "mine"}
	startProfile(t, d, client.ProfileOptions{All: true})
	startProfile(t, d, named)
	cluster.AwaitStatus(1, "both", func(s client.Status) bool { return len(s.Recordings) == 2 })
	d.Close()
	cluster.AwaitStatus(1, "one to go", func(s client.Status) bool { return len(s.Recordings) == 1 })
	d = cluster.Connect(0)
	_, _, err := d.StartProfile(ctx, named)
	Fails(t, err, client.ErrRefused, "has not stopped")
	_, err = d.Profile("mine").Stop(ctx)
	Must(t, err)
	named.Duration = time.Millisecond
	startProfile(t, d, named)
	cluster.AwaitStatus(1, "it to stop", func(s client.Status) bool { return len(s.Recordings) == 1 && s.Recordings[0].State == "stopped" })
}

func TestPeriodicDumpsHoldEachOperationOnce(t *testing.T) {
	cluster, folder := Start(t, 2, daemon.Config{}), t.TempDir()
	g := cluster.Group("job", 0, 1)
	p := startProfile(t, cluster.Connect(1), client.ProfileOptions{All: true, Buffer: 64 << 10})
	Must(t, os.Mkdir(filepath.Join(folder, "0001"), 0o700))
	dumps, seen := 0, map[any]int{}
	Must(t, p.DumpEvery(Context(t), folder, time.Millisecond, client.DumpOptions{}, func(dumped client.Dumped) {
		if dumps++; dumped.Files[0] != filepath.Join(folder, fmt.Sprintf("%04d", dumps+1), "p2pd.trace.json") {
			t.Error(dumped.Files)
		}
		for _, e := range readTrace(t, dumped.Files[0])["X send"] {
			seen[e.Args["number"]]++
		}
		if dumps <= 4 { // together, more than the buffer holds
			exchange(t, g, 300, 8)
		} else {
			_, err := p.Stop(Context(t))
			Must(t, err)
		}
	}))
	if len(seen) != 1200 || slices.Max(slices.Collect(maps.Values(seen))) != 1 {
		t.Fatalf("%d sends were dumped", len(seen))
	}
}

func TestARecordingWithNoDurationDoesNotStopByItself(t *testing.T) {
	d := Start(t, 2, daemon.Config{}).Connect(0)
	for range 200 {
		p := startProfile(t, d, client.ProfileOptions{All: true, Buffer: 64 << 10})
		if nodes, err := p.Pause(Context(t)); err != nil || nodes[0].State != "paused" || nodes[1].State != "paused" {
			t.Fatal(nodes, err)
		}
		Must(t, p.Discard(Context(t)))
	}
}

func TestAFullBufferSaysWhatItDropped(t *testing.T) {
	cluster := Start(t, 1, daemon.Config{})
	g, p := cluster.Group("job", 0, 0), startProfile(t, cluster.Connect(0), client.ProfileOptions{Buffer: 64 << 10})
	exchange(t, g, 500, 8)
	nodes, err := p.Stop(Context(t))
	if Must(t, err); nodes[0].Dropped == 0 || nodes[0].Records+nodes[0].Dropped != 1000 {
		t.Fatalf("%+v", nodes)
	}
}

func TestBadRequestsForARecordingAreNamed(t *testing.T) {
	d := Start(t, 2, daemon.Config{}).Connect(0)
	for cause, options := range map[string]client.ProfileOptions{
		`no node "n7": the members are n0, n1`: {Nodes: []string{"n7"}},
		"not for both":                         {Nodes: []string{"n0"}, All: true},
		"at least 64 KiB":                      {Buffer: 1},
		"here, 128 MiB each":                   {All: true, Buffer: 200 << 20},
		"duration":                             {Duration: -1},
	} {
		_, _, err := d.StartProfile(Context(t), options)
		Fails(t, err, client.ErrInvalid, cause)
	}
	p := startProfile(t, d, client.ProfileOptions{Buffer: 200 << 20})
	_, _, err := d.StartProfile(Context(t), client.ProfileOptions{Buffer: 200 << 20})
	Fails(t, err, nil, "leave it 56 MiB")
	_, err = p.Pause(Context(t), "n1")
	Fails(t, err, client.ErrInvalid, `not started on node "n1"`)
	_, err = p.Dump(Context(t), os.DevNull, client.DumpOptions{})
	Fails(t, err, nil, "not a directory")
	sends(t, p) // the export that failed has let go of its memory
}

func TestAStatusFromAnyNodeAndATimeoutNameTheRootOfAChainAcrossGroups(t *testing.T) {
	cluster, ctx := Start(t, 4, daemon.Config{}), Context(t)
	middle := cluster.Connect(1)
	join := func(name string, a, b *client.Daemon) (groups [2]*client.Group) {
		var joining errgroup.Group
		for rank, d := range []*client.Daemon{a, b} {
			joining.Go(func() (err error) { groups[rank], err = d.Group(ctx, name, rank, 2); return err })
		}
		Must(t, joining.Wait())
		return groups
	}
	data, pipeline := join("data", cluster.Connect(0), middle), join("pipeline", middle, cluster.Connect(2))
	exchange(t, pipeline[:], 2, 8)
	pipeline[0].Irecv(ctx, 1, 0)
	data[0].Irecv(ctx, 1, 0)
	process := fmt.Sprintf("rank 1 (pid %d)", os.Getpid())
	cause := `rank 0 waits for rank 1; ` + process + ` on node "n1" is waiting in group "pipeline", as its rank 0; there, ` +
		`rank 0 waits for rank 1; ` + process + ` on node "n2" has nothing in flight (last operation: recv #2 from rank 0, done `
	outsider := cluster.Connect(3)
	Await(t, "the diagnosis", func() bool {
		status, err := outsider.Status(ctx, "data")
		Must(t, err)
		d := status.Diagnoses[0]
		return strings.HasPrefix(d.Cause, cause) && slices.Equal(d.Roots, []int{1}) && d.Ranks[0].State == "waiting" && d.Ranks[1].Node == "n1"
	})
	impatient, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	Fails(t, data[0].Barrier(impatient), context.DeadlineExceeded, "has not called it", cause)
}
