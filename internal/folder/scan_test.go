package folder_test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"p2pd/internal/folder"
)

const lfsPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"

func TestAFolderAsPeopleHaveItArrivesAndWhatCannotIsNamed(t *testing.T) {
	kept := tree{
		"model.safetensors":              weights("w"),
		"._model.safetensors":            "\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X",
		"__MACOSX/._model.safetensors":   "\x00\x05\x16\x07",
		".no_exist/1f/model.safetensors": "",
		"consolidated.safetensors":       lfsPointer,
		"folder.safetensors/x":           "x",
		"-rf *\n\\:\xfe":                 "odd",
		strings.Repeat("n", 255):         "long",
	}
	from := kept.with(tree{
		"dangling": "-> nowhere", "old.safetensors": "-> model.safetensors/x", "ping": "-> pong", "pong": "-> ping",
		"self": "-> .", "up": "-> ..", draftPrefix + "x/new/y": "",
	}).write(t)
	must(t, syscall.Mkfifo(from+"/pipe", 0o600))
	must(t, syscall.Mknod(from+"/socket", syscall.S_IFSOCK|0o600, 0))

	to := t.TempDir() + "/copy"
	must(t, receive(t.Context(), from, to, false))
	kept.expect(t, to)
	source, err := folder.Scan(from)
	must(t, err)
	want := `[.p2pd-partial-x is a receiver's draft, and was left out ` +
		"consolidated.safetensors is a Git LFS pointer, whose weights `git lfs pull` would get " +
		`dangling is a link to nowhere, which does not exist, and was left out ` +
		`old.safetensors is a link to model.safetensors/x, which does not exist, and was left out ` +
		`ping is a loop of links, and was left out pipe is a named pipe, and was left out pong is a loop of links, and was left out ` +
		`self is a link to a folder that holds it, and was left out socket is a socket, and was left out ` +
		`up is a link to a folder that holds it, and was left out]`
	if got := fmt.Sprint(source.Listing.Notes); got != want {
		t.Fatal(got)
	}
}

func TestAFolderWhoseModelIsBrokenIsRefused(t *testing.T) {
	whole := weights("w")
	for want, files := range map[string]tree{
		"model.safetensors is not a valid safetensors file: it is truncated": {"model.safetensors": whole[:len(whole)-1], "other.safetensors": whole},
		"0 bytes cannot hold a header":                                       {"model.safetensors": ""},
		"model.safetensors is a Git LFS pointer":                             {"model.safetensors": lfsPointer, "config.json": "{}"},
		shard2 + " is a link to ../blobs/2":                                  {shard1: whole, shard2: "-> ../blobs/2", index: "{}"},
		shard1 + " is a Git LFS pointer":                                     {shard1: lfsPointer, shard2: whole},
		"unet/diffusion_pytorch_model.bin is a link":                         {"unet/diffusion_pytorch_model.bin": "-> gone", "vae/model.safetensors": whole},
	} {
		_, err := folder.Scan(files.write(t))
		fails(t, err, want)
	}
}
