package client_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
	"p2pd/link"
)

func TestMain(m *testing.M) { Main(m) }

func pair(t *testing.T) (c *Cluster, a, b *client.Group) {
	c = Start(t, 2, daemon.Config{})
	groups := c.Group("job", 0, 1)
	return c, groups[0], groups[1]
}

func wait(t *testing.T, f *client.Future) client.Message {
	t.Helper()
	m, err := f.Wait()
	Must(t, err)
	return m
}

func failure(f *client.Future) error {
	_, err := f.Wait()
	return err
}

func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func shared(t *testing.T, content []byte) []byte {
	memory, err := client.Alloc(len(content) + 100)
	Must(t, err)
	t.Cleanup(func() { Must(t, memory.Close()) })
	return append(memory.Bytes()[100:100], content...)
}

func TestEverySizeCrossesFromAndToEveryKindOfMemory(t *testing.T) {
	for name, c := range map[string]struct {
		config daemon.Config
		to     int
	}{
		"one node": {daemon.Config{}, 0},
		"tls":      {daemon.Config{}, 1},
		"mixed":    {daemon.Config{Plaintext: true, Transports: []link.Transport{link.TCP, link.QUIC}}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			cluster, ctx := Start(t, 2, c.config), Context(t)
			g := cluster.Group("job", 0, c.to)
			for _, size := range []int{0, 1, 32 << 10, 32<<10 + 1, 3<<20 + 5, 4<<20 + 1} {
				for kinds := range 4 {
					source, target := Noise(size, byte(kinds)), make([]byte, size)
					if kinds&1 != 0 {
						source = shared(t, source)
					}
					if kinds&2 != 0 {
						target = shared(t, target)
					}
					receiving := g[1].Irecv(ctx, 0, 0, client.Tensor{Data: target})
					Must(t, g[0].Send(ctx, 1, 0, client.Tensor{Data: source}))
					if wait(t, receiving); !bytes.Equal(source, target) {
						t.Fatalf("%d bytes arrived changed (kinds %d)", size, kinds)
					}
				}
			}
			status := cluster.AwaitStatus(0, "a status", func(client.Status) bool { return true })
			if usedLinks := strings.Contains(fmt.Sprintf("%+v", status.Links), "Role:out"); usedLinks != (c.to == 1) {
				t.Fatalf("the links are %+v", status.Links)
			}
		})
	}
}

func TestCrossedSendsLargerThanStagingDoNotDeadlock(t *testing.T) {
	_, a, b := pair(t)
	ctx, x, y := Context(t), client.Tensor{Data: Noise(60<<20, 1)}, client.Tensor{Data: Noise(60<<20, 2)}
	sends := []*client.Future{a.Isend(ctx, 1, 0, x), b.Isend(ctx, 0, 0, y)}
	atA, atB := a.Irecv(ctx, 1, 0), b.Irecv(ctx, 0, 0)
	if !bytes.Equal(wait(t, atA).Tensors[0].Data, y.Data) || !bytes.Equal(wait(t, atB).Tensors[0].Data, x.Data) {
		t.Fatal("the data differs")
	}
	wait(t, sends[0])
	wait(t, sends[1])
}

func TestOrderHoldsPerSourceAndTagAndAnySourceSaysWho(t *testing.T) {
	g, ctx := Start(t, 2, daemon.Config{}).Group("job", 0, 0, 1), Context(t)
	const count = 60
	for i := range count {
		for _, sender := range g[1:] {
			sender.Isend(ctx, 0, int64(i%2), client.Tensor{Data: bytes.Repeat([]byte{byte(i)}, 1+i%3*200_000)})
		}
	}
	for _, tag := range []int{1, 0} {
		next := map[int]int{1: tag, 2: tag}
		for range count {
			m := wait(t, g[0].Irecv(ctx, client.AnySource, int64(tag)))
			if got := int(m.Tensors[0].Data[0]); got != next[m.Source] {
				t.Fatalf("rank %d's message %d came in place of %d", m.Source, got, next[m.Source])
			}
			next[m.Source] += 2
		}
	}
}

func TestABatchKeepsNamesTypesAndShapesAndFillsByName(t *testing.T) {
	_, a, b := pair(t)
	ctx := Context(t)
	sent := []client.Tensor{
		{Name: "w", DType: "bfloat16", Shape: []int64{301, 999}, Data: Noise(2*301*999, 1)},
		{Name: "none", DType: "int8", Shape: []int64{0, 4}, Data: []byte{}},
		{Name: "step", DType: "int64", Shape: []int64{}, Data: Noise(8, 2)},
	}
	a.Isend(ctx, 1, 0, sent...)
	got := wait(t, b.Irecv(ctx, 0, 0)).Tensors
	if !reflect.DeepEqual(got, sent) {
		t.Fatal("the batch arrived changed")
	}
	clear(got[0].Data)
	a.Isend(ctx, 1, 0, sent...)
	if wait(t, b.Irecv(ctx, 0, 0, got[2], got[0], got[1])); !reflect.DeepEqual(got, sent) {
		t.Fatal("the batch was not filled by name")
	}
}

func TestAMismatchFailsBothEndsAndTouchesNothing(t *testing.T) {
	_, a, b := pair(t)
	ctx := Context(t)
	floats := func(name string, n int64) client.Tensor {
		return client.Tensor{Name: name, DType: "float32", Shape: []int64{n}, Data: make([]byte, 4*n)}
	}
	for _, n := range []int64{4, 1 << 20} {
		ints, sent := floats("", n), floats("", n)
		ints.DType, sent.Data = "int32", Noise(int(4*n), 1)
		for want, out := range map[string]client.Tensor{"expects int32": ints, fmt.Sprintf("expects float32 [%d]", n+1): floats("", n+1), "expects a batch": floats("w", n)} {
			sending := a.Isend(ctx, 1, 0, sent)
			Fails(t, failure(b.Irecv(ctx, 0, 0, out)), client.ErrMismatch, want, "receive from rank 0")
			Fails(t, failure(sending), client.ErrMismatch, want, "send to rank 1")
			if bytes.Count(out.Data, []byte{0}) != len(out.Data) {
				t.Fatal("the receive's memory was written")
			}
		}
	}
}

func TestTimeoutsSayWhatWasAwaitedAndConsumeNothing(t *testing.T) {
	c, a, b := pair(t)
	ctx, lost, kept := Context(t), client.Tensor{Data: []byte("lost")}, client.Tensor{Data: []byte("kept")}
	Fails(t, a.Send(briefly(t), 1, 3, lost), context.DeadlineExceeded, "send to rank 1", "tag 3", `rank 1 on node "n1" has posted no matching receive`)
	Fails(t, failure(b.Irecv(briefly(t), 0, 3)), context.DeadlineExceeded, `rank 0 on node "n0" has sent no message`)
	a.Isend(ctx, 1, 3, kept)
	if got := wait(t, b.Irecv(ctx, 0, 3)).Tensors[0].Data; string(got) != "kept" {
		t.Fatalf("got %q", got)
	}
	_, err := c.Connect(0).Group(briefly(t), "lonely", 1, 4)
	Fails(t, err, context.DeadlineExceeded, "ranks 0, 2, 3 have not joined")
}

func TestFacingSendsWaitAndStatusSaysSo(t *testing.T) {
	c, a, b := pair(t)
	ctx, x := Context(t), client.Tensor{Data: []byte{1}}
	first, second := a.Isend(ctx, 1, 0, x), b.Isend(ctx, 0, 0, x)
	c.AwaitStatus(0, "the diagnosis", func(s client.Status) bool { return strings.Contains(fmt.Sprint(s.Groups), "two sends face each other") })
	Must(t, a.Close())
	Fails(t, failure(first), context.Canceled, "the group was closed")
	Fails(t, failure(second), client.ErrPeerLost, `rank 0 on node "n0" has left`)
}

func TestACancelledTransferEndsTheSameWayAtBothEnds(t *testing.T) {
	_, a, b := pair(t)
	source, target := shared(t, Noise(8<<20, 1)), shared(t, make([]byte, 8<<20))
	want := bytes.Clone(source)
	for i := range 30 {
		contexts := []context.Context{Context(t), Context(t)}
		var cancel context.CancelFunc
		contexts[i%2], cancel = context.WithCancel(contexts[i%2])
		partner, release := context.WithCancel(contexts[1-i%2])
		contexts[1-i%2] = partner
		futures := []*client.Future{a.Isend(contexts[0], 1, int64(i), client.Tensor{Data: source}), b.Irecv(contexts[1], 0, int64(i), client.Tensor{Data: target})}
		time.Sleep(time.Duration(i*i) * 20 * time.Microsecond) // to cancel at many stages; any is right
		cancel()
		first := failure(futures[i%2])
		if first != nil {
			release()
		}
		second := failure(futures[1-i%2])
		if release(); (first == nil) != (second == nil) || first == nil && !bytes.Equal(target, want) {
			t.Fatalf("one end got %v and the other %v", first, second)
		}
		clear(target)
		a.Isend(Context(t), 1, -1)
		if wait(t, b.Irecv(Context(t), 0, -1)); bytes.Count(target, []byte{0}) != len(target) {
			t.Fatal("the memory was written after its receive had ended")
		}
	}
}

func TestGroupsRefuseWhatDoesNotBelong(t *testing.T) {
	c, _, _ := pair(t)
	d, ctx := c.Connect(1), Context(t)
	_, err := d.Group(ctx, "job", 0, 2)
	Fails(t, err, client.ErrRefused, `rank 0 is already taken by a running process on node "n0"`)
	_, err = d.Group(ctx, "job", 0, 2, client.WithToken("guess"))
	Fails(t, err, client.ErrRefused, "token")
	_, err = d.Group(ctx, "job", 2, 2)
	Fails(t, err, client.ErrInvalid, "ranks 0 to 1")
}

func TestBadArgumentsAreRefusedAndTheGroupGoesOn(t *testing.T) {
	_, a, b := pair(t)
	ctx := Context(t)
	Fails(t, a.Send(ctx, 2, 0, client.Tensor{}), client.ErrInvalid, "ranks 0 to 1")
	Fails(t, a.Send(ctx, 1, 0, client.Tensor{DType: "float32", Shape: []int64{3}, Data: make([]byte, 11)}), client.ErrInvalid, "11 bytes")
	Fails(t, a.Send(ctx, 1, 0, client.Tensor{Name: "w"}, client.Tensor{Name: "w"}), client.ErrInvalid, `"w"`)
	receiving := b.Irecv(ctx, 0, 0)
	Must(t, a.Send(ctx, 1, 0))
	if got := wait(t, receiving).Tensors; len(got) != 0 {
		t.Fatalf("an empty batch came as %v", got)
	}
}

func TestAStoppingDaemonFailsItsClientsAndTheirPeers(t *testing.T) {
	c, a, b := pair(t)
	atA, atB := a.Irecv(Context(t), 1, 0), b.Irecv(Context(t), client.AnySource, 0)
	c.Daemons[0].Close()
	Fails(t, failure(atB), client.ErrPeerLost, `node "n0"`, "stopping")
	Fails(t, failure(atA), nil, "stopping")
	Fails(t, a.Send(Context(t), 1, 0), client.ErrDaemon, "stopping")
}

func TestAMissingDaemonIsNamed(t *testing.T) {
	path := SocketPath(t)
	t.Setenv("P2PD_SOCKET", path)
	if _, err := client.Connect(t.Context()); !errors.Is(err, client.ErrDaemon) || !strings.Contains(err.Error(), "listening at "+path+":") {
		t.Fatal(err)
	}
}
