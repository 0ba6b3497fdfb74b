package client_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/fdio"
	"p2pd/internal/proto"
	. "p2pd/internal/testbed"
)

// frameCounter stands between clients and their daemons, and counts the frames in both directions.
type frameCounter struct {
	t      *testing.T
	counts [256]atomic.Int64 // by kind
}

// connect attaches a client to a daemon through the counter.
func (c *frameCounter) connect(d *daemon.Daemon) *client.Daemon {
	path := SocketPath(c.t)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	Must(c.t, err)
	defer listener.Close()
	toDaemon, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: d.Socket()})
	Must(c.t, err)

	var relays sync.WaitGroup
	c.t.Cleanup(relays.Wait)
	relays.Go(func() {
		defer toDaemon.Close()
		toClient, err := listener.AcceptUnix()
		if err != nil {
			return
		}
		defer toClient.Close()
		relays.Go(func() { c.relay(toClient, toDaemon) })
		c.relay(toDaemon, toClient)
	})
	attached, err := client.Connect(Context(c.t), client.WithSocket(path))
	Must(c.t, err)
	c.t.Cleanup(func() { attached.Close() })
	return attached
}

// relay counts each frame before it passes it on, with any descriptors that have come.
func (c *frameCounter) relay(from, to *net.UnixConn) {
	defer func() { _ = to.CloseWrite() }()
	conn, err := fdio.New(from)
	if err != nil {
		return
	}
	var files []*os.File
	var unsent []byte
	frames := proto.Scanner{Read: func(p []byte) (int, error) {
		err := pass(to, unsent, files)
		if err != nil {
			return 0, err
		}
		files = nil
		n, err := conn.ReadFiles(p, make([]byte, 64), &files)
		unsent = append(unsent[:0], p[:n]...)
		return n, err
	}}
	for {
		kind, _, err := frames.Next()
		if err != nil {
			return
		}
		c.counts[kind].Add(1)
	}
}

func pass(to *net.UnixConn, data []byte, files []*os.File) error {
	if len(data) == 0 {
		return nil
	}
	var rights []byte
	for _, file := range files {
		defer file.Close()
		rights = append(rights, unix.UnixRights(int(file.Fd()))...)
	}
	n, _, err := to.WriteMsgUnix(data, rights, nil)
	if err == nil && n < len(data) {
		return io.ErrShortWrite
	}
	return err
}

// take returns the counts since the last call, by kind, and their sum.
func (c *frameCounter) take() (byKind map[proto.Kind]int64, total int64) {
	byKind = map[proto.Kind]int64{}
	for kind := range c.counts {
		count := c.counts[kind].Swap(0)
		if count > 0 {
			byKind[proto.Kind(kind)] = count
			total += count
		}
	}
	return byKind, total
}

func formPair(t *testing.T, clients ...*client.Daemon) (groups [2]*client.Group) {
	var joining errgroup.Group
	for rank, d := range clients {
		joining.Go(func() (err error) {
			groups[rank], err = d.Group(Context(t), "job", rank, 2)
			return err
		})
	}
	Must(t, joining.Wait())
	return groups
}

func TestASendOfOneMiBTakesAtMostEightLocalFrames(t *testing.T) {
	cluster, counter := Start(t, 2, daemon.Config{}), &frameCounter{t: t}
	g := formPair(t, counter.connect(cluster.Daemons[0]), counter.connect(cluster.Daemons[1]))
	ctx, sent := Context(t), client.Tensor{Data: Noise(1<<20, 1)}
	posted := func(node int) {
		cluster.AwaitStatus(node, "the operation", func(s client.Status) bool { return len(s.Groups[0].Waiting) > 0 })
	}

	for _, c := range []struct {
		sendFirst bool
		out       []client.Tensor
	}{
		{false, []client.Tensor{{Data: make([]byte, 1<<20)}}}, // this first one also maps the bounce buffers
		{true, []client.Tensor{{Data: make([]byte, 1<<20)}}},
		{false, nil},
		{true, nil},
	} {
		counter.take()
		var sending, receiving *client.Future
		if c.sendFirst {
			sending = g[0].Isend(ctx, 1, 0, sent)
			posted(0)
			receiving = g[1].Irecv(ctx, 0, 0, c.out...)
		} else {
			receiving = g[1].Irecv(ctx, 0, 0, c.out...)
			posted(1)
			sending = g[0].Isend(ctx, 1, 0, sent)
		}
		wait(t, sending)
		got := wait(t, receiving).Tensors[0].Data

		byKind, total := counter.take()
		report := fmt.Sprintf("send first %v, %d tensors in out: %d frames, by kind %v", c.sendFirst, len(c.out), total, byKind)
		t.Log(report)
		if total > 8 || byKind[proto.KindDelivered] != 1 || !bytes.Equal(got, sent.Data) {
			t.Error(report)
		}
	}
}

func TestALargeMessageIsHandedOverInFewerFramesThanItHasChunks(t *testing.T) {
	cluster, ctx := Start(t, 2, daemon.Config{Links: 1}), Context(t)
	atSender, atReceiver := &frameCounter{t: t}, &frameCounter{t: t}
	g := formPair(t, atSender.connect(cluster.Daemons[0]), atReceiver.connect(cluster.Daemons[1]))
	const size = 128 << 20
	sent, got := Noise(size, 1), make([]byte, size)
	receiving := g[1].Irecv(ctx, 0, 0, client.Tensor{Data: got})
	Must(t, g[0].Send(ctx, 1, 0, client.Tensor{Data: sent}))
	wait(t, receiving)

	// How many slots a sender fills at a time depends on how receipts bunch, so only the receiver's count is bounded.
	_, senders := atSender.take()
	byKind, receivers := atReceiver.take()
	chunks := size / daemon.DefaultChunks.Max
	t.Logf("%d chunks took %d frames at the sender, and %d at the receiver", chunks, senders, receivers)
	if receivers >= chunks || byKind[proto.KindStage] == 0 || !bytes.Equal(got, sent) {
		t.Errorf("the receiver's frames were %v, or the bytes differ", byKind)
	}
}
