package client_test

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

// killedSize takes long enough to copy that a kill after the first byte comes before the last.
const killedSize = 48 << 20

func filledWith(value byte) []client.Tensor {
	return []client.Tensor{{Name: "w", Data: bytes.Repeat([]byte{value}, killedSize)}}
}

// fetchAcross kills node 1's daemon once it has begun to fill out, calls meanwhile, and starts the next.
func fetchAcross(ctx context.Context, t *testing.T, c *Cluster, meanwhile func()) (version int64, filled []byte) {
	t.Helper()
	kill := c.Spawn(1)
	worker := c.Connect(1).Store("")
	worker.SetStallTimeout(time.Minute) // on a busy machine, the restart and the second download take more than the usual 5 s
	// The race detector does not watch mapped memory, so the test may look at it during the copy.
	out, err := syscall.Mmap(-1, 0, killedSize, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	Must(t, err)
	t.Cleanup(func() { Must(t, syscall.Munmap(out)) })

	fetched := make(chan error, 1)
	go func() {
		got, err := worker.Fetch(ctx, "m", client.FetchOptions{}, client.Tensor{Name: "w", Data: out})
		version = got.Version
		fetched <- err
	}()
	for out[0] == 0 && len(fetched) == 0 {
		runtime.Gosched()
	}
	kill()
	meanwhile()
	c.Spawn(1)
	Must(t, <-fetched)
	return version, out
}

func TestACopyEndsWithItsOwnVersionAfterAKillAndACancellation(t *testing.T) {
	t.Parallel()
	c := Start(t, 2, daemon.Config{})
	trainer := c.Connect(0).Store("")
	first := publish(t, trainer, filledWith(1))
	ctx, cancel := context.WithCancel(Context(t))
	version, out := fetchAcross(ctx, t, c, func() {
		publish(t, trainer, model(2))
		cancel()
	})
	if version != first || bytes.Count(out, []byte{1}) != killedSize {
		t.Fatalf("got version %d, want %d; or out is not whole", version, first)
	}
}

func TestACopyWhoseVersionIsGoneTakesANewerOne(t *testing.T) {
	t.Parallel()
	c := Start(t, 2, daemon.Config{StoreKeep: 1})
	trainer := c.Connect(0).Store("")
	values := map[int64]byte{publish(t, trainer, filledWith(1)): 1}
	version, out := fetchAcross(Context(t), t, c, func() { values[publish(t, trainer, filledWith(2))] = 2 })
	// It is the first only if the copy has outrun the kill.
	if bytes.Count(out, []byte{values[version]}) != killedSize {
		t.Fatalf("out is not version %d of %v", version, values)
	}
}

func TestAFetchIntoAFolderOutlivesKillsAtAnyMoment(t *testing.T) {
	t.Parallel()
	c := Start(t, 2, daemon.Config{})
	want := Noise(8<<20, 1)
	publish(t, c.Connect(0).Store(""), []client.Tensor{{Name: "w", Data: want}})
	kill := c.Spawn(1)
	worker, folder := c.Connect(1).Store(""), t.TempDir()

	for delay := time.Millisecond; delay < 200*time.Millisecond; delay *= 4 {
		fetched := make(chan error)
		go func() {
			_, _, err := worker.FetchPath(Context(t), "m", folder, client.FetchOptions{})
			fetched <- err
		}()
		time.Sleep(delay)
		kill()
		kill = c.Spawn(1)
		Must(t, <-fetched)

		path := filepath.Join(folder, "model.safetensors")
		got, err := os.ReadFile(path)
		Must(t, err)
		Must(t, os.Remove(path))
		left, err := os.ReadDir(folder)
		Must(t, err)
		if !bytes.HasSuffix(got, want) || len(left) > 0 {
			t.Fatalf("after a kill at %v the file differs, or these are left: %v", delay, left)
		}
	}
}
