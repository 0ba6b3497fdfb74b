package folder_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"p2pd/internal/folder"
)

func TestLinksAreReplacedAndNeverWrittenThrough(t *testing.T) {
	cache := tree{
		"blobs/1": "shared", "blobs/2": "shared", "elsewhere/x": "shared",
		"snapshot/config.json": "-> ../blobs/1", "snapshot/vocab": "-> ../blobs/2", "snapshot/sub": "-> ../elsewhere",
		"snapshot/dangling": "-> ../blobs/3", "snapshot/loop": "-> loop", "latest": "-> snapshot",
	}
	from := tree{"config.json": "new", "sub/x": "new"}.write(t)
	root := cache.write(t)
	must(t, os.Link(root+"/blobs/1", root+"/snapshot/hard"))
	for _, name := range []string{"vocab", "dangling", "loop", "hard"} {
		must(t, receive(t.Context(), from+"/config.json", root+"/snapshot/"+name, false))
		cache["snapshot/"+name] = "new"
	}
	must(t, receive(t.Context(), from, root+"/latest", false))
	delete(cache, "snapshot/sub")
	cache.with(tree{"snapshot/config.json": "new", "snapshot/sub/x": "new"}).expect(t, root)
}

func TestDotsAfterALinkLeadWhereTheyDoForEveryOtherProgram(t *testing.T) {
	files := tree{"run/from/x": "right", "run/to/stale": "old", "run/last/": "", "latest": "-> run/last", "from/x": "wrong", "to/precious": "old"}
	root := files.write(t)
	must(t, receive(t.Context(), root+"/latest/../from", root+"/latest/../to", true))
	fails(t, receive(t.Context(), root+"/from", root+"/to/mistyped/..", true), "mistyped")
	delete(files, "run/to/stale")
	files.with(tree{"run/to/x": "right"}).expect(t, root)
}

func TestStandardOutputIsNoDestination(t *testing.T) {
	file, err := os.Create(t.TempDir() + "/redirected")
	must(t, err)
	defer file.Close()
	root := tree{"stdout": fmt.Sprint("-> /proc/self/fd/", file.Fd())}.write(t)
	fails(t, folder.CheckPath(root+"/stdout", false), "neither a file nor a folder")
}

func TestDeleteMakesTheFolderEqualAndReachesNothingOutside(t *testing.T) {
	outside := tree{"precious": "old"}.write(t)
	source := tree{"was-folder": "new", "was-file/x": "new", "sub/x": "new", "hollow/": ""}
	to := tree{"was-folder/x": "old", "was-file": "old", "sub/y": "old", "hollow/y": "old", ".hidden": "old", "deep/er/x": "old", "out": "-> " + outside}.write(t)
	fails(t, receive(t.Context(), source.write(t), to, false), "was-file is in the way", "--delete")

	arrival, err := begin(t.Context(), source.write(t), to, true)
	must(t, err)
	deleted, err := arrival.Commit(t.Context())
	arrival.Close()
	if err != nil || deleted != 7 {
		t.Fatal(deleted, err)
	}
	source.expect(t, to)
	tree{"precious": "old"}.expect(t, outside)
}

func TestDeleteTouchesAFolderOnlyIfThatIsThePath(t *testing.T) {
	from, to := tree{"x": "new"}.write(t), tree{"x/inner": "old", "y": "old"}.write(t)
	must(t, receive(t.Context(), from+"/x", to+"/z", true))
	tree{"x/inner": "old", "y": "old", "z": "new"}.expect(t, to)
	must(t, receive(t.Context(), from+"/x", to, true))
	tree{"x": "new"}.expect(t, to)
}

func TestDeleteSparesWhatTheSourceCouldNotSend(t *testing.T) {
	to := tree{"data/only-copy": "old", "stale": "old"}.write(t)
	must(t, receive(t.Context(), tree{"x": "new", "data": "-> /unmounted/data"}.write(t), to, true))
	tree{"x": "new", "data/only-copy": "old"}.expect(t, to)
}

func TestDeleteIsRefusedWhereItLooksLikeASlip(t *testing.T) {
	files := tree{"home/alice/thesis": "old", "link": "-> home/alice"}
	root := files.write(t)
	t.Setenv("HOME", root+"/home/alice")
	for _, path := range []string{"home/alice/", "home", "link"} {
		fails(t, receive(t.Context(), arrives.write(t), root+"/"+path, true), "your home folder")
	}
	t.Setenv("HOME", "")
	fails(t, receive(t.Context(), tree{"hollow/": ""}.write(t), root, true), "the source holds no files")
	files.expect(t, root)
}

func TestNothingIsDeletedOrRenamedAcrossAMount(t *testing.T) {
	data, to := tree{"precious": "old"}.write(t), tree{"deep/data/": ""}.write(t)
	err := syscall.Mount(data, to+"/deep/data", "", syscall.MS_BIND, "")
	if err != nil && os.Getenv("CI") == "" {
		t.Skip("it needs root, to mount")
	}
	must(t, err)
	defer func() { must(t, syscall.Unmount(to+"/deep/data", syscall.MNT_DETACH)) }()

	fails(t, receive(t.Context(), arrives.write(t), to, true), "deep/data is a mount point")
	fails(t, receive(t.Context(), tree{"a": "new", "deep/data/x": "new"}.write(t), to, false), "deep/data is a mount point")
	must(t, receive(t.Context(), arrives.write(t), to, false))
	must(t, receive(t.Context(), tree{"x": "new", "y": "new"}.write(t), to+"/deep/data", false))
	arrives.with(tree{"deep/data/precious": "old", "deep/data/x": "new", "deep/data/y": "new"}).expect(t, to)
}

func TestAShellThatIsInTheFolderSeesTheArrival(t *testing.T) {
	from, to := arrives.write(t), before.write(t)
	t.Chdir(to)
	must(t, receive(t.Context(), from, ".", true))
	content, err := os.ReadFile("a.json")
	if string(content) != "new" {
		t.Fatal(content, err)
	}
	arrives.expect(t, to)
}

func TestALiveReceiversDraftIsLeftAlone(t *testing.T) {
	to := before.write(t)
	inner, err := begin(t.Context(), tree{"inner": "live"}.write(t), to+"/extra", false)
	must(t, err)
	outer, err := begin(t.Context(), tree{"outer": "live"}.write(t), to, false)
	must(t, err)
	must(t, folder.Repair(t.Context(), to))
	fails(t, receive(t.Context(), arrives.write(t), to, true), "another receiver has a draft")
	must(t, receive(t.Context(), arrives.write(t), to, false))
	for _, live := range []*folder.Arrival{inner, outer} {
		_, err = live.Commit(t.Context())
		must(t, err)
		live.Close()
	}
	before.with(arrives).with(tree{"extra/inner": "live", "outer": "live"}).expect(t, to)
}

func TestReceiversThatComeAtOnceLeaveOneVersion(t *testing.T) {
	version := func(value string) tree { return named("a b sub/c sub/d", value) }
	for round := range 10 {
		to := filepath.Join(t.TempDir(), "new")
		var receivers errgroup.Group
		for _, value := range strings.Fields("1 2 3 4") {
			from := version(value).write(t)
			receivers.Go(func() error { return receive(t.Context(), from, to, round%2 == 0) })
		}
		must(t, receivers.Wait())
		shown, _ := read(t, to)
		version(shown["a"][len(shown["a"])-1:]).expect(t, to)
	}
}

func TestWhatAppearsDuringTheTransferIsCheckedToo(t *testing.T) {
	to := tree{}.write(t)
	arrival, err := begin(t.Context(), named(shards, "n").write(t), to, false)
	must(t, err)
	named("model.safetensors", "o").writeInto(t, to)
	_, err = arrival.Commit(t.Context())
	arrival.Close()
	fails(t, err, "holds model.safetensors")
	named("model.safetensors", "o").expect(t, to)
}

func TestASenderCannotPlantADraft(t *testing.T) {
	l := folder.Listing{Folder: true, Entries: []folder.Entry{{Folder: true}, {Path: []byte(draftPrefix + "x"), Folder: true}}}
	_, err := folder.Begin(t.Context(), t.TempDir(), l, folder.Options{})
	fails(t, err, "is not inside the folder")
}
