package client_test

import (
	"bytes"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

// Several times what the bounce buffers hold is in flight, and it ends in another order than it began.
func TestMessagesShareTheBounceBufferAndAreStagedWhenItIsFull(t *testing.T) {
	t.Parallel()
	_, a, b := pair(t)
	ctx, random := Context(t), rand.New(rand.NewPCG(1, 1))
	const count = 100
	noise := Noise(2<<20, 1)
	var sent, got [count][]byte
	var futures []*client.Future
	for tag := range count {
		sent[tag] = noise[random.IntN(1<<20):][:1+random.IntN(1<<20)]
		got[tag] = make([]byte, len(sent[tag]))
		futures = append(futures, b.Irecv(ctx, 0, int64(tag), client.Tensor{Data: got[tag]}))
	}
	for _, tag := range random.Perm(count) {
		futures = append(futures, a.Isend(ctx, 1, int64(tag), client.Tensor{Data: sent[tag]}))
	}

	for _, future := range futures {
		wait(t, future)
	}
	for tag := range count {
		if !bytes.Equal(got[tag], sent[tag]) {
			t.Fatalf("message %d arrived changed", tag)
		}
	}
}

func TestNamedMemoryTakesOnlyAMessageThatFitsIt(t *testing.T) {
	t.Parallel()
	_, a, b := pair(t)
	ctx := Context(t)
	for _, elements := range []int64{50_000, 3_000_000} {
		data := Noise(4*int(elements), 1)
		for _, memory := range [][]byte{make([]byte, len(data)), shared(t, make([]byte, len(data)))} {
			out := client.Tensor{DType: "float32", Shape: []int64{elements}, Data: memory}

			receiving := b.Irecv(ctx, 0, 0, out)
			Fails(t, a.Send(ctx, 1, 0, client.Tensor{DType: "int32", Shape: out.Shape, Data: data}), client.ErrMismatch)
			Fails(t, failure(receiving), client.ErrMismatch)
			if !bytes.Equal(memory, make([]byte, len(data))) {
				t.Fatal("a message of the same size and another dtype has changed out")
			}

			receiving = b.Irecv(ctx, 0, 0, out)
			Must(t, a.Send(ctx, 1, 0, client.Tensor{DType: "float32", Shape: []int64{2, elements / 2}, Data: data}))
			wait(t, receiving)
			if !bytes.Equal(memory, data) {
				t.Fatal("a message of another shape arrived changed")
			}
		}
	}
}

func TestSharedMemoryCannotBeClosedUnderABatchThatIsCopied(t *testing.T) {
	t.Parallel()
	_, a, b := pair(t)
	memory, err := client.Alloc(8 << 20)
	Must(t, err)
	sending := a.Isend(Context(t), 1, 0, client.Tensor{Name: "x", Data: memory.Bytes()}, client.Tensor{Name: "y", Data: []byte{1}})
	Fails(t, memory.Close(), client.ErrInvalid, "still using")
	wait(t, b.Irecv(Context(t), 0, 0))
	wait(t, sending)
	Must(t, memory.Close())
}

func TestAClientThatReturnsToASmallerAllowanceGoesOn(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 2, daemon.Config{RestartWait: time.Minute}), Context(t)
	door := SocketPath(t) // while this link is missing, the client cannot return
	Must(t, os.Symlink(cluster.Daemons[0].Socket(), door))
	late, err := client.Connect(ctx, client.WithSocket(door))
	Must(t, err)
	defer late.Close()
	g := formPair(t, late, cluster.Connect(1))

	// Each kind of operation has more arrays than the 8 that a late client may map. Some are too large to bounce.
	const count = 10
	content := func(i int) []byte { return Noise(100_000+i%2*4<<20, byte(i)) }
	var futures []*client.Future
	var received, reduced [count][]byte
	for i := range count {
		received[i], reduced[i] = shared(t, make([]byte, len(content(i)))), shared(t, content(i))
		futures = append(futures,
			g[0].Isend(ctx, 1, 0, client.Tensor{Data: shared(t, content(i))}),
			g[0].Irecv(ctx, 1, 0, client.Tensor{Data: received[i]}),
			g[0].IAllReduce(ctx, client.Tensor{Data: reduced[i]}, client.Tensor{Data: reduced[i]}, client.BXor))
	}
	_, err = late.Status(ctx, "") // by its end the daemon has them all
	Must(t, err)

	Must(t, os.Remove(door))
	cluster.Daemons[0].Drain(ctx)
	cluster.Revive(0)
	for range 24 {
		cluster.Connect(0)
	}
	Must(t, os.Symlink(cluster.Daemons[0].Socket(), door))

	for range count {
		echo := wait(t, g[1].Irecv(ctx, 0, 0)).Tensors[0]
		Must(t, g[1].Send(ctx, 0, 0, echo))
		Must(t, g[1].AllReduce(ctx, echo, echo, client.BXor))
	}
	for _, future := range futures {
		wait(t, future)
	}
	for i := range count {
		if !bytes.Equal(received[i], content(i)) || !bytes.Equal(reduced[i], make([]byte, len(content(i)))) {
			t.Fatalf("array %d is wrong", i)
		}
	}
}
