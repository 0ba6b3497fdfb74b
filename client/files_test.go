package client_test

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	"p2pd/internal/folder"
	. "p2pd/internal/testbed"
)

type tree map[string]string // a name that ends in a slash is a folder

func (files tree) write(t *testing.T) string {
	root := t.TempDir()
	for name, content := range files {
		Must(t, os.MkdirAll(filepath.Dir(root+"/"+name), 0o755))
		if !strings.HasSuffix(name, "/") {
			Must(t, os.WriteFile(root+"/"+name, []byte(content), 0o644))
		}
	}
	return root
}

func (files tree) expect(t *testing.T, root string) {
	t.Helper()
	found := tree{}
	Must(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if children, _ := os.ReadDir(path); err != nil || path == root || len(children) > 0 {
			return err
		}
		content, _ := os.ReadFile(path)
		found[path[len(root)+1:]+map[bool]string{true: "/"}[entry.IsDir()]] = string(content)
		return nil
	}))
	if !maps.Equal(found, files) {
		t.Fatalf("%s holds %q, or other content than %q", root, slices.Sorted(maps.Keys(found)), slices.Sorted(maps.Keys(files)))
	}
}

func safetensorsFile() string {
	header := `{"__metadata__":{"format":"pt"},"b":{"dtype":"F32","shape":[],"data_offsets":[2000000,2000004]},` +
		`"w":{"dtype":"BF16","shape":[1000,1000],"data_offsets":[0,2000000]}}  `
	return string(binary.LittleEndian.AppendUint64(nil, uint64(len(header)))) + header + string(Noise(2000004, 1))
}

type ends struct {
	t    *testing.T
	a, b *client.Daemon
}

func twoEnds(t *testing.T) ends {
	c := Start(t, 2, daemon.Config{})
	return ends{t, c.Connect(0), c.Connect(1)}
}

func (e ends) move(ctx context.Context, from, to string, sending client.FileOptions) (summary client.FileSummary, sendErr, recvErr error) {
	var receiver sync.WaitGroup
	receiving := Context(e.t)
	receiver.Go(func() { summary, recvErr = e.b.RecvPath(receiving, to, "n0", client.FileOptions{}) })
	_, sendErr = e.a.SendPath(ctx, from, "n1", sending)
	receiver.Wait()
	return summary, sendErr, recvErr
}

func (e ends) mustMove(from, to string) client.FileSummary {
	e.t.Helper()
	summary, sendErr, recvErr := e.move(Context(e.t), from, to, client.FileOptions{})
	Must(e.t, sendErr)
	Must(e.t, recvErr)
	return summary
}

func TestAFolderArrivesIdentical(t *testing.T) {
	files := tree{"model.safetensors": safetensorsFile(), "empty": "", "hollow/": "", "a/b/odd \xff\n name": "text", "a/big.bin": string(Noise(3<<20, 2))}
	from, to := files.write(t), t.TempDir()
	Must(t, os.Symlink("a/big.bin", from+"/linked"))
	Must(t, os.Chmod(from+"/empty", 0o755))
	summary := twoEnds(t).mustMove(from, to+"/new/copy")
	files["linked"] = files["a/big.bin"]
	files.expect(t, to+"/new/copy")
	if info, _ := os.Stat(to + "/new/copy/empty"); summary.Files != 5 || summary.Tensors != 2 || info.Mode()&0o100 == 0 {
		t.Fatalf("%+v, mode %v", summary, info.Mode())
	}
}

func TestWhatIsThereAlreadyIsReplacedOnlyByName(t *testing.T) {
	e, from := twoEnds(t), tree{"x": "new", "sub/y": "new"}.write(t)
	to := tree{"x": "old", "sub/y": "old", "sub/z": "old", "plain": "old"}.write(t)
	e.mustMove(from, to)
	e.mustMove(from+"/x", to+"/sub")
	e.mustMove(from+"/x", to+"/made/")
	_, sendErr, recvErr := e.move(Context(t), from, to+"/plain", client.FileOptions{})
	Fails(t, recvErr, nil, "plain is a file")
	Fails(t, sendErr, client.ErrAborted, "plain is a file")
	tree{"x": "new", "sub/y": "new", "sub/z": "old", "sub/x": "new", "made/x": "new", "plain": "old"}.expect(t, to)
}

func TestASafetensorsFileTravelsAsItsTensors(t *testing.T) {
	const listingTag, keptTag = -1, -4
	e, ctx := twoEnds(t), Context(t)
	path := tree{"m.safetensors": safetensorsFile()}.write(t) + "/m.safetensors"
	go e.a.SendPath(ctx, path, "n1", client.FileOptions{}) //nolint:errcheck // it fails when this receiver leaves
	g, err := e.b.Group(ctx, "files/n0/n1/", 1, 2)
	Must(t, err)
	wait(t, g.Irecv(ctx, 0, listingTag))
	Must(t, g.Send(ctx, 0, keptTag, client.Tensor{Data: []byte("[]")}))
	got := wait(t, g.Irecv(ctx, 0, 0)).Tensors
	if len(got) != 3 || got[1].Name != "w" || got[1].DType != "bfloat16" || !slices.Equal(got[1].Shape, []int64{1000, 1000}) || got[2].DType != "float32" {
		t.Fatalf("%d tensors, or the wrong ones", len(got))
	}
}

func TestAFailureIsToldAtBothEndsAndChangesNothing(t *testing.T) {
	e, whole := twoEnds(t), safetensorsFile()
	from, before := tree{"cut/m.safetensors": whole[:len(whole)-1], "big": string(Noise(60<<20, 1))}.write(t), tree{"kept": "old"}
	interruptible, interrupt := context.WithCancel(Context(t))
	defer interrupt()
	for _, c := range []struct {
		path, cause string
		progress    func(done, total int64)
	}{
		{"cut", "m.safetensors is not a valid safetensors file: it is truncated", nil},
		{"absent", "absent: no such file", nil},
		{"big", "big changed while it was being sent", func(int64, int64) { _ = os.Truncate(from+"/big", 59<<20) }},
		{"big", "interrupted", func(int64, int64) { interrupt() }},
	} {
		to := before.write(t)
		_, sendErr, recvErr := e.move(interruptible, from+"/"+c.path, to+"/kept", client.FileOptions{Progress: c.progress})
		Fails(t, sendErr, nil, c.cause)
		Fails(t, recvErr, client.ErrAborted, c.cause)
		for _, kept := range folder.Leftovers(to, "") {
			Fails(t, recvErr, nil, kept.Path)
			Must(t, os.RemoveAll(kept.Path))
		}
		before.expect(t, to)
	}
}

func TestNoNameThatIsSentLeavesTheFolder(t *testing.T) {
	e, ctx := twoEnds(t), Context(t)
	type fields = map[string]any
	for _, listing := range []fields{
		{"folder": true, "entries": []fields{{"folder": true}, {"path": []byte("../../escaped")}}},
		{"folder": true, "entries": []fields{{"folder": true}, {"path": []byte("/tmp/escaped")}}},
		{"name": []byte("../escaped"), "entries": []fields{{}}},
	} {
		outer, failed := tree{"inner/": ""}.write(t), make(chan error)
		go func() {
			_, err := e.b.RecvPath(ctx, outer+"/inner", "n0", client.FileOptions{})
			failed <- err
		}()
		g, err := e.a.Group(ctx, "files/n0/n1/", 0, 2)
		Must(t, err)
		encoded, _ := json.Marshal(listing)
		Must(t, g.Send(ctx, 1, -1, client.Tensor{Data: encoded}))
		Must(t, g.Close())
		Fails(t, <-failed, nil, "escaped")
		tree{"inner/": ""}.expect(t, outer)
	}
}

func TestAnUnknownNodeIsNamedBesideTheKnownOnes(t *testing.T) {
	t.Parallel()
	_, err := twoEnds(t).a.SendPath(Context(t), t.TempDir(), "n7", client.FileOptions{})
	Fails(t, err, client.ErrInvalid, `unknown node "n7"`, "n0, n1")
}
