package client_test

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/safetensors"
	. "p2pd/internal/testbed"
)

const modelSize = 3<<20 + 4

func model(seed byte) []client.Tensor {
	return []client.Tensor{
		{Name: "flag", DType: "bool", Shape: []int64{3}, Data: []byte{1, 0, seed & 1}},
		{Name: "wide", DType: "bfloat16", Shape: []int64{2, modelSize / 4}, Data: Noise(modelSize, seed)},
		{Name: "empty", DType: "float32", Shape: []int64{0, 5}, Data: []byte{}},
		{Name: "step", DType: "int64", Shape: []int64{}, Data: Noise(8, seed)},
	}
}

// stepped changes one byte in a hundred.
func stepped(tensors []client.Tensor) []client.Tensor {
	tensors = slices.Clone(tensors)
	tensors[1].Data = slices.Clone(tensors[1].Data)
	for i := 0; i < modelSize; i += 100 {
		tensors[1].Data[i]++
	}
	return tensors
}

func publish(t *testing.T, s *client.Store, tensors []client.Tensor) int64 {
	t.Helper()
	version, err := s.Publish(Context(t), "m", tensors...)
	Must(t, err)
	return version
}

func fetches(t *testing.T, s *client.Store, options client.FetchOptions, version int64, want []client.Tensor) {
	t.Helper()
	got, err := s.Fetch(Context(t), "m", options)
	if Must(t, err); got.Version != version || !reflect.DeepEqual(got.Tensors, want) {
		t.Fatalf("got version %d, want %d; or its tensors differ", got.Version, version)
	}
}

func held(t *testing.T, s *client.Store) (text string) {
	t.Helper()
	in, err := s.Versions(Context(t), "")
	Must(t, err)
	for _, v := range in.Versions {
		text += fmt.Sprint(v.Version, v.Whole, v.Partial, ";")
	}
	return text
}

// traffic returns the bytes that a node has sent and received on data links.
func traffic(c *Cluster, node int) (sent, received int64) {
	for _, l := range c.AwaitStatus(node, "", func(client.Status) bool { return true }).Links {
		if l.Role != "control" {
			sent, received = sent+l.SentBytes, received+l.ReceivedBytes
		}
	}
	return sent, received
}

// oneLink keeps a busy machine from causing resends, which would spoil the counts.
var oneLink = daemon.Config{Links: 1}

func TestAVersionOutlivesItsPublisherAndWakesAWaitingWorker(t *testing.T) {
	c := Start(t, 2, daemon.Config{})
	trainer, worker := c.Connect(0), c.Connect(1).Store("")
	first := publish(t, trainer.Store(""), model(1))
	trainer.Close()
	fetches(t, worker, client.FetchOptions{}, first, model(1))

	out, waited := model(9), make(chan client.Weights)
	go func() {
		got, _ := worker.Fetch(Context(t), "m", client.FetchOptions{NewerThan: first}, out[3], out[2], out[1], out[0])
		waited <- got
	}()
	second := publish(t, c.Connect(0).Store(""), model(2))
	if got := <-waited; got.Version != second || second <= first || !reflect.DeepEqual(out, model(2)) {
		t.Fatalf("got version %d after %d, want %d; or out differs", got.Version, first, second)
	}
	fetches(t, worker, client.FetchOptions{Version: first}, first, model(1))

	brief, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	_, err := worker.Fetch(brief, "m", client.FetchOptions{NewerThan: second})
	Fails(t, err, context.DeadlineExceeded, `fetch "m"`, fmt.Sprint("the newest version is ", second))
	_, err = worker.Fetch(Context(t), "m", client.FetchOptions{Version: first}, out[1:]...)
	if Fails(t, err, client.ErrMismatch, `has "flag", but out does not`); !reflect.DeepEqual(out, model(2)) {
		t.Fatal("out was written")
	}
}

func TestNodesPassAVersionOnAndEachFetchesOnceForItsWorkers(t *testing.T) {
	c := Start(t, 4, oneLink)
	trainer, tensors := c.Connect(0).Store(""), model(1)
	var version, sentBefore int64
	receivedBefore := make([]int64, 4)
	for round, most := range []int64{modelSize * 11 / 10, modelSize / 20} {
		var workers errgroup.Group
		for i := range 6 {
			s, after := c.Connect(1+i%3).Store(""), version
			workers.Go(func() error {
				got, err := s.Fetch(Context(t), "m", client.FetchOptions{NewerThan: after})
				if err == nil && !reflect.DeepEqual(got.Tensors, tensors) {
					err = fmt.Errorf("worker %d has other tensors", i)
				}
				return err
			})
		}
		version = publish(t, trainer, tensors)
		Must(t, workers.Wait())
		sent, _ := traffic(c, 0)
		if sent-sentBefore > most {
			t.Fatalf("round %d: the publisher sent %d bytes", round, sent-sentBefore)
		}
		for node := 1; node < 4; node++ {
			_, received := traffic(c, node)
			if received-receivedBefore[node] > most {
				t.Fatalf("round %d: node %d received %d bytes", round, node, received-receivedBefore[node])
			}
			receivedBefore[node] = received
		}
		sentBefore, tensors = sent, stepped(tensors)
	}
}

func TestANodeWithThePreviousVersionGetsTheDifferenceBehindOneWithout(t *testing.T) {
	c := Start(t, 3, oneLink)
	trainer, veteran := c.Connect(0).Store(""), c.Connect(1).Store("")
	fetches(t, veteran, client.FetchOptions{}, publish(t, trainer, model(1)), model(1))
	_, before := traffic(c, 1)
	next := append([]client.Tensor{{Name: "new", DType: "uint8", Shape: []int64{7}, Data: Noise(7, 1)}}, stepped(model(1))...)
	version := publish(t, trainer, next)
	fetches(t, c.Connect(2).Store(""), client.FetchOptions{}, version, next)
	fetches(t, veteran, client.FetchOptions{}, version, next)
	_, after := traffic(c, 1)
	fetches(t, veteran, client.FetchOptions{}, publish(t, trainer, next), next)
	if _, unchanged := traffic(c, 1); after-before > modelSize/20 || unchanged != after {
		t.Fatalf("it received %d bytes, and %d when nothing had changed", after-before, unchanged-after)
	}
}

func TestOnlyTheKeysThatAreAskedForCross(t *testing.T) {
	c := Start(t, 3, oneLink)
	version, worker := publish(t, c.Connect(0).Store(""), model(1)), c.Connect(1).Store("")
	fetches(t, worker, client.FetchOptions{Keys: []string{"step", "flag"}}, version, []client.Tensor{model(1)[3], model(1)[0]})
	if _, received := traffic(c, 1); received > 100 || held(t, worker) != fmt.Sprint(version, " [n0] [n1];") {
		t.Fatalf("it received %d bytes, and the cluster holds %s", received, held(t, worker))
	}
	_, err := worker.Fetch(Context(t), "m", client.FetchOptions{Keys: []string{"typo"}})
	Fails(t, err, client.ErrMismatch, `has no tensor "typo"`)
	fetches(t, c.Connect(2).Store(""), client.FetchOptions{}, version, model(1)) // it is behind a node that lacks most
	fetches(t, worker, client.FetchOptions{}, version, model(1))
}

func TestANodeFollowsOnlyThoseThatNeedTheSamePieces(t *testing.T) {
	c := Start(t, 4, oneLink)
	version, step := publish(t, c.Connect(0).Store(""), model(1)), client.FetchOptions{Keys: []string{"step"}}
	fetches(t, c.Connect(1).Store(""), client.FetchOptions{}, version, model(1))
	fetches(t, c.Connect(2).Store(""), step, version, model(1)[3:])
	fetches(t, c.Connect(3).Store(""), step, version, model(1)[3:])
	c.AwaitStatus(2, "it to pass the piece on", func(client.Status) bool { sent, _ := traffic(c, 2); return sent > 0 })
	if sent, _ := traffic(c, 1); sent > 0 {
		t.Fatalf("the node that fetched everything was asked for %d bytes", sent)
	}
}

func TestALookAtOneTensorDoesNotCostTheWholeVersionThatIsHeld(t *testing.T) {
	c := Start(t, 2, oneLink)
	trainer, worker := c.Connect(0).Store(""), c.Connect(1).Store("")
	fetches(t, worker, client.FetchOptions{}, publish(t, trainer, model(1)), model(1))
	_, before := traffic(c, 1)
	for range 3 {
		fetches(t, worker, client.FetchOptions{Keys: []string{"step"}}, publish(t, trainer, model(1)), model(1)[3:])
	}
	fetches(t, worker, client.FetchOptions{}, publish(t, trainer, model(1)), model(1))
	if _, after := traffic(c, 1); after != before {
		t.Fatalf("it received %d bytes, and nothing had changed", after-before)
	}
}

func TestTiedMemoryTakesOnlyEqualTensors(t *testing.T) {
	s := Start(t, 1, daemon.Config{}).Connect(0).Store("")
	pair := func(a, b []byte) []client.Tensor { return []client.Tensor{{Name: "a", Data: a}, {Name: "b", Data: b}} }
	tied := []byte{0}
	publish(t, s, pair([]byte{1}, []byte{1}))
	_, err := s.Fetch(Context(t), "m", client.FetchOptions{}, pair(tied, tied)...)
	Must(t, err)
	publish(t, s, pair([]byte{2}, []byte{3}))
	_, err = s.Fetch(Context(t), "m", client.FetchOptions{}, pair(tied, tied)...)
	if Fails(t, err, client.ErrMismatch, `"a" and "b" share memory`); tied[0] != 1 {
		t.Fatalf("out holds %d", tied[0])
	}
}

func TestWhatARestartLosesComesFromOtherHoldersOrIsAnError(t *testing.T) {
	c := Start(t, 3, daemon.Config{RestartWait: time.Minute})
	restart := func(node int) {
		c.Daemons[node].Drain(Context(t))
		c.Revive(node)
		c.AwaitStatus(node, "every member", func(s client.Status) bool { return len(s.Members) == 3 })
	}
	trainer, worker := c.Connect(1).Store(""), c.Connect(2).Store("")
	first := publish(t, trainer, model(1))
	fetches(t, worker, client.FetchOptions{}, first, model(1))
	restart(1)
	fetches(t, trainer, client.FetchOptions{}, first, model(1))
	restart(2)
	fetches(t, worker, client.FetchOptions{}, first, model(1))

	second := publish(t, trainer, model(2))
	restart(1)
	got, err := worker.Fetch(Context(t), "m", client.FetchOptions{})
	expectCulprit(t, err, client.ErrLost, -1, "n1")
	if Fails(t, err, client.ErrLost, fmt.Sprint("version ", second, " is lost"), `"n1"`, "restarted"); got.Version != second || got.Tensors != nil {
		t.Fatalf("got %+v", got)
	}
	waited := make(chan client.Weights)
	go func() {
		got, _ := worker.Fetch(Context(t), "m", client.FetchOptions{NewerThan: second})
		waited <- got
	}()
	restart(2)
	if third := publish(t, trainer, model(3)); third <= second || !reflect.DeepEqual(<-waited, client.Weights{Version: third, Tensors: model(3)}) {
		t.Fatalf("version %d came after %d, or the worker did not get it", third, second)
	}
}

func TestNumbersRiseWhenEveryDaemonHasRestarted(t *testing.T) {
	c := Start(t, 1, daemon.Config{RestartWait: time.Minute})
	s := c.Connect(0).Store("")
	before := publish(t, s, model(1))
	c.Daemons[0].Drain(Context(t))
	c.Revive(0)
	brief, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err := s.Fetch(brief, "m", client.FetchOptions{})
	Fails(t, err, context.DeadlineExceeded)
	if after := publish(t, s, model(1)); after <= before {
		t.Fatalf("%d came after %d", after, before)
	}
}

func TestRetentionKeepsTheNewestAndAFullStoreRefusesAndLosesNothing(t *testing.T) {
	c := Start(t, 1, daemon.Config{StoreLimit: 3*modelSize + 100<<10})
	c.Add(func(config *daemon.Config) { config.StoreLimit = modelSize / 2 })
	c.AwaitStatus(1, "both", func(s client.Status) bool { return len(s.Members) == 2 })
	s := c.Connect(0).Store("")
	var versions []int64
	for seed := range byte(5) {
		versions = append(versions, publish(t, s, model(seed)))
	}
	kept := fmt.Sprint(versions[3], " [n0] [];", versions[4], " [n0] [];")
	_, err := s.Fetch(Context(t), "m", client.FetchOptions{Version: versions[2]})
	Fails(t, err, client.ErrLost, "discarded for newer ones")
	_, err = s.Publish(Context(t), "m", client.Tensor{Name: "big", Data: make([]byte, 2*modelSize)})
	Fails(t, err, client.ErrLimit, `node "n0" has no room for 6.0 MiB`, "--store-limit")
	_, err = c.Connect(1).Store("").Fetch(Context(t), "m", client.FetchOptions{})
	if Fails(t, err, client.ErrLimit, `node "n1" has no room`); held(t, s) != kept {
		t.Fatalf("the cluster holds %s, want %s", held(t, s), kept)
	}
	fetches(t, s, client.FetchOptions{}, versions[4], model(4))
}

func TestAVersionThatNobodyUsesExpires(t *testing.T) {
	c := Start(t, 1, daemon.Config{StoreAge: 100 * time.Millisecond})
	s := c.Connect(0).Store("")
	publish(t, s, model(1))
	c.AwaitStatus(0, "an empty store", func(s client.Status) bool { return s.Store.UsedBytes == 0 })
	_, err := s.Fetch(Context(t), "m", client.FetchOptions{})
	Fails(t, err, client.ErrLost)
}

func TestATokenKeepsJobsApartAndDeletingFreesEveryNode(t *testing.T) {
	c := Start(t, 2, daemon.Config{})
	ours, theirs := c.Connect(0).Store("ours"), c.Connect(1).Store("theirs")
	first, second, other := publish(t, ours, model(1)), publish(t, ours, model(2)), publish(t, theirs, model(3))
	worker := c.Connect(1).Store("ours")
	fetches(t, worker, client.FetchOptions{}, second, model(2))
	_, err := theirs.Delete(Context(t), "m", second)
	Fails(t, err, client.ErrInvalid, "under this token")
	_, err = theirs.Fetch(Context(t), "m", client.FetchOptions{Version: second})
	if Fails(t, err, client.ErrLost); held(t, theirs) != fmt.Sprint(other, " [n1] [];") || held(t, c.Connect(0).Store("")) != "" {
		t.Fatalf("they see %s", held(t, theirs))
	}
	_, err = worker.Delete(Context(t), "m", second)
	Must(t, err)
	fetches(t, worker, client.FetchOptions{}, first, model(1))
	for _, s := range []*client.Store{worker, theirs} {
		if in, err := s.Delete(Context(t), "m", 0); err != nil || len(in.Versions) != 1 {
			t.Fatal(in, err)
		}
	}
	for node := range 2 {
		c.AwaitStatus(node, "an empty store", func(s client.Status) bool { return s.Store.UsedBytes == 0 && s.Store.Versions == 0 })
	}
	fetches(t, worker, client.FetchOptions{}, publish(t, ours, model(4)), model(4))
}

func TestFilesComeByteForByteAndAsTensorsAndTensorsAsAFile(t *testing.T) {
	c := Start(t, 2, daemon.Config{})
	trainer, worker, folder := c.Connect(0).Store(""), c.Connect(1).Store(""), t.TempDir()
	publish(t, trainer, model(1))
	_, summary, err := worker.FetchPath(Context(t), "m", folder, client.FetchOptions{})
	Must(t, err)
	file, err := os.ReadFile(filepath.Join(folder, "model.safetensors"))
	Must(t, err)
	_, tensors, err := safetensors.Index(bytes.NewReader(file), int64(len(file)))
	if Must(t, err); summary.Tensors != 4 || tensors[0].Name != "step" || tensors[0].Offset%8 != 0 {
		t.Fatalf("%+v, %+v", summary, tensors)
	}

	files := map[string][]byte{"model.safetensors": file, "sub/\xff.json": []byte("{}\r\n"), "sub/none": {}, "z.bin": Noise(1<<20+1, 2)}
	Must(t, os.MkdirAll(filepath.Join(folder, "sub", "bare"), 0o755))
	for name, content := range files {
		Must(t, os.WriteFile(filepath.Join(folder, name), content, 0o644))
	}
	version, _, err := trainer.PublishPath(Context(t), "m", folder)
	Must(t, err)
	fetches(t, worker, client.FetchOptions{Keys: []string{"flag", "wide", "empty", "step"}}, version, model(1))
	target := filepath.Join(t.TempDir(), "copy")
	_, _, err = worker.FetchPath(Context(t), "m", target, client.FetchOptions{})
	Must(t, err)
	for name, content := range files {
		if got, err := os.ReadFile(filepath.Join(target, name)); err != nil || !bytes.Equal(got, content) {
			t.Fatalf("%q differs: %v", name, err)
		}
	}
	_, err = os.Stat(filepath.Join(target, "sub", "bare"))
	Must(t, err)

	Must(t, os.WriteFile(filepath.Join(folder, "sub", "twin.safetensors"), file, 0o644))
	version, _, err = trainer.PublishPath(Context(t), "m", folder)
	Must(t, err)
	twin := model(1)[1:2]
	twin[0].Name = "sub/twin.safetensors:wide"
	fetches(t, worker, client.FetchOptions{Keys: []string{twin[0].Name}}, version, twin)
}

func TestMetadataComesBackWithItsVersion(t *testing.T) {
	c := Start(t, 2, daemon.Config{})
	trainer, worker := c.Connect(0).Store(""), c.Connect(1).Store("")
	first := publish(t, trainer.WithMetadata(map[string]any{"step": uint64(1<<63 + 1)}), model(1))
	second := publish(t, trainer, model(2))
	for version, want := range map[int64]string{first: `{"step":9223372036854775809}`, second: ""} {
		got, err := worker.Fetch(Context(t), "m", client.FetchOptions{Version: version})
		Must(t, err)
		if string(got.Metadata) != want {
			t.Fatalf("got %q, want %q", got.Metadata, want)
		}
	}

	_, err := trainer.WithMetadata(math.NaN()).Publish(Context(t), "m", model(3)...)
	Fails(t, err, client.ErrInvalid, "not JSON")
	_, err = trainer.WithMetadata(make([]byte, 1<<20)).Publish(Context(t), "m", model(3)...)
	Fails(t, err, client.ErrLimit, "1 MiB")
}

func TestAnEmptySelectionIsRefused(t *testing.T) {
	s := Start(t, 1, daemon.Config{}).Connect(0).Store("")
	version := publish(t, s, model(1))
	_, err := s.Publish(Context(t), "m")
	Fails(t, err, client.ErrInvalid, "nothing to publish")
	_, _, err = s.PublishPath(Context(t), "m", t.TempDir())
	Fails(t, err, client.ErrInvalid, "holds no files")
	_, err = s.Fetch(Context(t), "m", client.FetchOptions{Keys: []string{}})
	Fails(t, err, client.ErrInvalid, "nothing to fetch")
	_, _, err = s.FetchPath(Context(t), "m", t.TempDir(), client.FetchOptions{Keys: []string{}})
	Fails(t, err, client.ErrInvalid, "nothing to fetch")
	_, err = s.Fetch(Context(t), "m", client.FetchOptions{}, model(1)[:0]...)
	Fails(t, err, client.ErrInvalid, "nothing to fill")
	fetches(t, s, client.FetchOptions{}, version, model(1))
}

func TestAFetchThatIsCancelledLeavesOneVersionInOut(t *testing.T) {
	s := Start(t, 1, daemon.Config{}).Connect(0).Store("")
	const size = 64 << 20
	want := bytes.Repeat([]byte{1}, size)
	version := publish(t, s, []client.Tensor{{Name: "w", Data: want}})

	// The race detector does not watch mapped memory, so the test may look at it during the copy.
	out, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	Must(t, err)
	ctx, cancel := context.WithCancel(Context(t))
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for out[0] == 0 && ctx.Err() == nil {
			runtime.Gosched()
		}
		cancel()
	})
	got, err := s.Fetch(ctx, "m", client.FetchOptions{}, client.Tensor{Name: "w", Data: out})
	cancel()
	watcher.Wait()
	if err != nil || got.Version != version || !bytes.Equal(out, want) {
		t.Errorf("got version %d and error %v; the last byte is %d", got.Version, err, out[size-1])
	}
	Must(t, syscall.Munmap(out))
}
