package client_test

import (
	"bytes"
	"runtime"
	"strings"
	"testing"
	"time"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

func receivedBytes(s client.Status) (total int64) {
	for _, l := range s.Links {
		if l.Role == "in" {
			total += l.ReceivedBytes
		}
	}
	return total
}

func TestAMessageCrossesBeforeItsReceiveButIsWrittenOnlyIfItFits(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 2, daemon.Config{}), Context(t)
	g, data := cluster.Group("job", 0, 1), Noise(1<<20, 1)
	misfit, fit := g[0].Isend(ctx, 1, 0, client.Tensor{Data: data}), g[0].Isend(ctx, 1, 0, client.Tensor{Data: data})
	cluster.AwaitStatus(1, "both messages' bytes", func(s client.Status) bool { return receivedBytes(s) >= 2<<20 })

	out := make([]byte, 2<<20)
	Fails(t, failure(g[1].Irecv(ctx, 0, 0, client.Tensor{Data: out})), client.ErrMismatch)
	Fails(t, failure(misfit), client.ErrMismatch)
	if !bytes.Equal(out, make([]byte, len(out))) {
		t.Fatal("a message that does not fit was written")
	}
	Must(t, failure(g[1].Irecv(ctx, 0, 0, client.Tensor{Data: out[:1<<20]})))
	Must(t, failure(fit))
	if !bytes.Equal(out[:1<<20], data) {
		t.Fatal("the bytes are wrong")
	}
}

func TestMessagesThatNobodyReceivesHoldUpNoOther(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 2, daemon.Config{}), Context(t)
	g, data := cluster.Group("job", 0, 1), Noise(8<<20, 2)
	for range 20 { // more than staging holds
		g[0].Isend(ctx, 1, 0, client.Tensor{Data: data})
	}
	sent, out := g[0].Isend(ctx, 1, 1, client.Tensor{Data: data}), make([]byte, len(data))
	Must(t, failure(g[1].Irecv(ctx, 0, 1, client.Tensor{Data: out})))
	Must(t, failure(sent))
	if !bytes.Equal(out, data) {
		t.Fatal("the bytes are wrong")
	}
}

// Its one chunk is staged for the first daemon, and again for the next.
func TestAMessageThatHadCrossedEarlyIsSentAgainAfterARestart(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 2, daemon.Config{RestartWait: time.Minute}), Context(t)
	g, data := cluster.Group("job", 0, 1), Noise(100_000, 3)
	sent := g[0].Isend(ctx, 1, 0, client.Tensor{Data: data})
	cluster.AwaitStatus(1, "its bytes", func(s client.Status) bool { return receivedBytes(s) >= 100_000 })
	cluster.Daemons[1].Drain(ctx)
	cluster.Revive(1)

	out := make([]byte, len(data))
	Must(t, failure(g[1].Irecv(ctx, 0, 0, client.Tensor{Data: out})))
	Must(t, failure(sent))
	if !bytes.Equal(out, data) {
		t.Fatal("the bytes are wrong")
	}
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // The second empties the pools.
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// It is not parallel, because it weighs the whole process.
func TestMessagesThatPassAnUnreceivedOneLeaveNothingBehind(t *testing.T) {
	const messages, nameSize = 200, 60 << 10 // a longer name would not stay in the daemon
	cluster, ctx := Start(t, 1, daemon.Config{}), Context(t)
	g := cluster.Group("job", 0, 0)
	g[0].Isend(ctx, 1, 0, client.Tensor{Data: make([]byte, 8<<20)}) // more than may go early

	tensor := client.Tensor{Name: strings.Repeat("n", nameSize), Data: make([]byte, 40<<10)}
	pass := func() {
		sent := g[0].Isend(ctx, 1, 1, tensor)
		Must(t, failure(g[1].Irecv(ctx, 0, 1)))
		Must(t, failure(sent))
	}
	pass()
	before := liveHeap()
	for range messages {
		pass()
	}

	kept := liveHeap() - before
	if kept > messages*nameSize/2 {
		t.Fatalf("%d bytes are kept of messages that have ended", kept)
	}
}
