package client_test

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

const mib = 1 << 20

// crossed returns the bytes that a node's daemon has received.
func crossed(t *testing.T, d *client.Daemon) (bytes int64) {
	status, err := d.Status(Context(t), "")
	Must(t, err)
	for _, link := range status.Links {
		bytes += link.ReceivedBytes
	}
	return bytes
}

// cancelAt returns a context that ends once so many bytes are done.
func cancelAt(t *testing.T, bytes int64) (context.Context, func(done, total int64)) {
	ctx, cancel := context.WithCancel(Context(t))
	t.Cleanup(cancel)
	return ctx, func(done, _ int64) {
		if done >= bytes {
			cancel()
		}
	}
}

// keptFile returns the path of a file in the only draft in a folder.
func keptFile(t *testing.T, folder, name string) string {
	t.Helper()
	paths, err := filepath.Glob(folder + "/.p2pd-partial-*/new/" + name)
	if len(paths) != 1 {
		t.Fatal("kept:", paths, err)
	}
	return paths[0]
}

// flip changes a byte, and neither the size nor the time.
func flip(t *testing.T, path string, offset int) string {
	info, err := os.Stat(path)
	Must(t, err)
	content, err := os.ReadFile(path)
	Must(t, err)
	content[offset]++
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	Must(t, err)
	_, err = file.WriteAt(content[offset:][:1], int64(offset))
	Must(t, err)
	Must(t, file.Close())
	Must(t, os.Chtimes(path, info.ModTime(), info.ModTime()))
	return string(content)
}

func expectOnlyTheRestCrossed(t *testing.T, s client.FileSummary, leastReused, crossed int64) {
	t.Helper()
	rest := s.Bytes - s.Reused
	if s.Reused < leastReused || crossed < rest || crossed > rest+mib/4 {
		t.Fatalf("of %d bytes, %d were reused and %d crossed", s.Bytes, s.Reused, crossed)
	}
}

func TestASendGoesOnFromWhatHasArrivedAndIsStillRight(t *testing.T) {
	t.Parallel()
	files := tree{"big": string(Noise(24*mib+5, 1)), "sub/small": "small", "empty": ""}
	e, from, parent := twoEnds(t), files.write(t), t.TempDir()

	var sender sync.WaitGroup
	ctx, progress := cancelAt(t, 12*mib)
	sender.Go(func() { _, _ = e.a.SendPath(Context(t), from, "n1", client.FileOptions{}) })
	_, err := e.b.RecvPath(ctx, parent+"/copy", "n0", client.FileOptions{Progress: progress})
	sender.Wait()
	Fails(t, err, context.Canceled, "MiB is kept: run the same command", "rm -r '"+parent+"/.p2pd-partial-")

	flip(t, keptFile(t, parent, "big"), 100)
	files["big"] = flip(t, from+"/big", mib)
	e = twoEnds(t) // whose links have counted nothing
	summary := e.mustMove(from, parent+"/copy")
	expectOnlyTheRestCrossed(t, summary, 11*mib, crossed(t, e.b))
	files.expect(t, parent+"/copy")
	if left, _ := os.ReadDir(parent); len(left) != 1 {
		t.Fatal(left)
	}
}

func TestAFetchGoesOnFromTheDiskOnceItsDaemonHasLostEverything(t *testing.T) {
	t.Parallel()
	c := Start(t, 2, daemon.Config{})
	files := tree{"a.safetensors": safetensorsFile(), "big": string(Noise(16*mib+5, 1)), "sub/small": "small"}
	trainer, from, to := c.Connect(0).Store(""), files.write(t), t.TempDir()
	_, _, err := trainer.PublishPath(Context(t), "m", from)
	Must(t, err)

	ctx, progress := cancelAt(t, 9*mib)
	_, _, err = c.Connect(1).Store("").FetchPath(ctx, "m", to, client.FetchOptions{Progress: progress})
	Fails(t, err, context.Canceled, "MiB is kept: run the same command")
	c.Daemons[1].Close()

	flip(t, keptFile(t, to, "big"), 100)
	files["big"] = flip(t, from+"/big", mib)
	_, _, err = trainer.PublishPath(Context(t), "m", from)
	Must(t, err)
	c.Revive(1)
	worker := c.Connect(1)
	_, summary, err := worker.Store("").FetchPath(Context(t), "m", to, client.FetchOptions{})
	Must(t, err)
	expectOnlyTheRestCrossed(t, summary, 8*mib, crossed(t, worker))
	files.expect(t, to)
}

func TestAFetchOfTensorsGoesOnThoughTheFileHasThemInAnotherOrder(t *testing.T) {
	t.Parallel()
	c := Start(t, 1, daemon.Config{})
	store, to := c.Connect(0).Store(""), t.TempDir()
	publish(t, store, []client.Tensor{
		{Name: "narrow", Data: Noise(2*mib+3, 1)},
		{Name: "wide", DType: "float32", Shape: []int64{3 * mib}, Data: Noise(12*mib, 2)},
	})
	_, _, err := store.FetchPath(Context(t), "m", to+"/whole", client.FetchOptions{})
	Must(t, err)
	ctx, progress := cancelAt(t, 4*mib)
	_, _, err = store.FetchPath(ctx, "m", to+"/resumed", client.FetchOptions{Progress: progress})
	Fails(t, err, context.Canceled)

	_, summary, err := store.FetchPath(Context(t), "m", to+"/resumed", client.FetchOptions{})
	Must(t, err)
	whole, err := os.ReadFile(to + "/whole")
	Must(t, err)
	tree{"whole": string(whole), "resumed": string(whole)}.expect(t, to)
	if summary.Reused < 3*mib {
		t.Fatalf("%d bytes were reused", summary.Reused)
	}
}

func TestATransferThatSucceedsDoesNotAskToBeRunAgain(t *testing.T) {
	t.Parallel()
	store := Start(t, 1, daemon.Config{}).Connect(0).Store("")
	from, to := tree{"big": string(Noise(8*mib, 1)), "small": "small"}.write(t), t.TempDir()
	_, _, err := store.PublishPath(Context(t), "m", from)
	Must(t, err)
	ctx, progress := cancelAt(t, 2*mib)
	_, _, err = store.FetchPath(ctx, "m", to, client.FetchOptions{Progress: progress})
	Fails(t, err, context.Canceled)

	_, _, err = store.PublishPath(Context(t), "m", from+"/small")
	Must(t, err)
	_, summary, err := store.FetchPath(Context(t), "m", to, client.FetchOptions{})
	Must(t, err)
	if len(summary.Notes) != 1 || !strings.Contains(summary.Notes[0], "kept for another transfer") {
		t.Fatal(summary.Notes)
	}
}

func TestProgressStaysTrueAcrossADaemonsRestart(t *testing.T) {
	t.Parallel()
	c := Start(t, 2, daemon.Config{})
	kill := c.Spawn(1)
	files := tree{"big": string(Noise(24*mib, 1))}
	from, to := files.write(t), t.TempDir()

	var sender sync.WaitGroup
	var sendErr error
	var steps []int64
	a, b, killed := c.Connect(0), c.Connect(1), make(chan struct{})
	killOnce := sync.OnceFunc(func() {
		kill()
		close(killed)
	})
	received := make(chan error)
	sender.Go(func() { _, sendErr = a.SendPath(Context(t), from, "n1", client.FileOptions{}) })
	go func() {
		_, err := b.RecvPath(Context(t), to, "n0", client.FileOptions{Progress: func(done, _ int64) {
			steps = append(steps, done)
			if done >= 4*mib {
				killOnce()
			}
		}})
		received <- err
	}()
	<-killed
	c.Spawn(1)
	Must(t, <-received)
	sender.Wait()
	Must(t, sendErr)

	files.expect(t, to)
	if !slices.IsSorted(steps) || slices.Index(steps, 24*mib) != len(steps)-1 {
		t.Fatal("it went back, or was whole early:", steps)
	}
}
