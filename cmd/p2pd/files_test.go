package main

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

func folderWith(t *testing.T, names ...string) string {
	folder := t.TempDir()
	for _, name := range names {
		Must(t, os.WriteFile(filepath.Join(folder, name), Noise(1<<20, 1), 0o600))
	}
	return folder
}

func holds(t *testing.T, folder string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(folder)
	Must(t, err)
	if !slices.EqualFunc(entries, want, func(e os.DirEntry, name string) bool { return e.Name() == name }) {
		t.Fatalf("the folder holds %v, want %v", entries, want)
	}
}

// twoNodes returns the flags that choose each. P2PD_DELETE is set, and must have no effect.
func twoNodes(t *testing.T) (cluster *Cluster, a, b string) {
	cluster = Start(t, 2, daemon.Config{})
	t.Setenv("P2PD_DELETE", "true")
	return cluster, "--socket=" + cluster.Daemons[0].Socket(), "--socket=" + cluster.Daemons[1].Socket()
}

// transcript returns all that a command prints, and its status.
func transcript(t *testing.T, args ...string) error {
	var out bytes.Buffer
	if run(Context(t), args, &out, &out) != 0 {
		out.WriteString("failed")
	}
	return errors.New(out.String())
}

func TestRecvRefusesOldWeightsAtBothEndsUntilToldToDelete(t *testing.T) {
	cluster, a, b := twoNodes(t)
	from, to := folderWith(t, "pytorch_model.bin"), folderWith(t, "model.safetensors", "notes")
	Must(t, os.Symlink("nowhere", from+"/dangling\x1b"))
	move := func(flags ...string) (sender, receiver error) {
		sent := make(chan error)
		go func() { sent <- transcript(t, "send", from, "--to=n1", a) }()
		receiver = transcript(t, append([]string{"recv", to, "--from=n0", b}, flags...)...)
		return <-sent, receiver
	}

	sender, receiver := move()
	Fails(t, sender, nil, "holds model.safetensors", "failed")
	Fails(t, receiver, nil, "holds model.safetensors", "--delete", "failed")
	holds(t, to, "model.safetensors", "notes")
	expectNoDataReceived(t, cluster)

	sender, receiver = move("--delete")
	Fails(t, sender, nil, `p2pd: dangling\x1b is a link to nowhere`, "sent ")
	Fails(t, receiver, nil, `p2pd: dangling\x1b is a link to nowhere`, "deleted 2 files")
	holds(t, to, "pytorch_model.bin")
}

func expectNoDataReceived(t *testing.T, cluster *Cluster) {
	t.Helper()
	status, err := cluster.Connect(1).Status(Context(t), "")
	Must(t, err)
	for _, link := range status.Links {
		if link.ReceivedBytes > 128<<10 {
			t.Fatalf("%d bytes came before the refusal", link.ReceivedBytes)
		}
	}
}

func TestFetchRefusesOldWeightsBeforeTheVersionCrosses(t *testing.T) {
	cluster, a, b := twoNodes(t)
	old := []string{"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"}
	_, err := cluster.Connect(0).Store("").Publish(Context(t), "tensors", client.Tensor{Name: "w", Data: Noise(1<<20, 2)})
	Must(t, err)
	prints(t, []string{"1 file"}, "publish", "files", folderWith(t, "pytorch_model.bin"), a)
	to := folderWith(t, old...)

	for _, args := range [][]string{{"tensors", to}, {"tensors", to + "/model.safetensors"}, {"tensors", to, "--tensor=w"}, {"files", to}} {
		_, err = p2pd(t, append([]string{"fetch", b}, args...)...)
		Fails(t, err, nil, old...)
	}
	_, err = p2pd(t, "fetch", "tensors", to, "--tensor=w", b)
	Fails(t, err, nil, "remove them, or choose another folder")
	_, _, err = cluster.Connect(1).Store("").FetchPath(Context(t), "files", to, client.FetchOptions{})
	Fails(t, err, client.ErrMismatch)
	_, err = p2pd(t, "fetch", "tensors", to, "--tensor=w", "--delete", b)
	Fails(t, err, nil, "--delete is refused with --tensor")
	holds(t, to, old...)
	expectNoDataReceived(t, cluster)

	prints(t, []string{`"deleted": 3`}, "fetch", "tensors", to, "--delete", "--json", b)
	holds(t, to, "model.safetensors")
	prints(t, []string{"deleted 1 file"}, "fetch", "files", to, "--delete", b)
	holds(t, to, "pytorch_model.bin")
}

func TestMetadataComesBackWithTheVersion(t *testing.T) {
	_, a, b := twoNodes(t)
	from := folderWith(t, "x")
	prints(t, []string{`"metadata": null`}, "publish", "m", from, "--json", a)
	prints(t, []string{`"step": 12345678901234567890`}, "publish", "m", from, `--metadata={"step": 12345678901234567890}`, "--json", a)
	prints(t, []string{`"step": 12345678901234567890`}, "fetch", "m", t.TempDir(), "--json", b)
	_, err := p2pd(t, "publish", "m", from, "--metadata=step=3", a)
	Fails(t, err, nil, "not JSON")
}

func TestAFolderWithNoFilesIsNotPublished(t *testing.T) {
	_, a, _ := twoNodes(t)
	from := t.TempDir()
	Must(t, os.Symlink("/unmounted", from+"/data"))
	_, err := p2pd(t, "publish", "m", from, a)
	Fails(t, err, nil, "holds no files", "data is a link to /unmounted")
}

func TestAFetchThatGetsNothingStillRemovesADeadDraft(t *testing.T) {
	_, a, _ := twoNodes(t)
	to := folderWith(t, "kept")
	Must(t, os.MkdirAll(to+"/.p2pd-partial-"+strings.Repeat("A", 26)+"/new", 0o700))
	_, err := p2pd(t, "fetch", "absent", to, "--timeout=200ms", a)
	Fails(t, err, nil, "absent")
	holds(t, to, "kept")
}
