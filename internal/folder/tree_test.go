package folder_test

import (
	"context"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"p2pd/internal/folder"
)

const draftPrefix = ".p2pd-partial-"

// tree maps paths to contents. A path that ends in a slash is an empty folder, and a content that starts with "-> " is a link.
type tree map[string]string

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fails(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Fatalf("got error %v, want one that says %q", err, word)
		}
	}
}

// write makes the tree in a folder that is alone in its parent.
func (files tree) write(t *testing.T) string {
	root := filepath.Join(t.TempDir(), "folder")
	files.writeInto(t, root)
	return root
}

func (files tree) writeInto(t *testing.T, root string) {
	must(t, os.MkdirAll(root, 0o755))
	for name, content := range files {
		path := root + "/" + name
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		target, isLink := strings.CutPrefix(content, "-> ")
		switch {
		case isLink:
			must(t, os.Symlink(target, path))
		case !strings.HasSuffix(name, "/"):
			must(t, os.WriteFile(path, []byte(content), 0o644))
		}
	}
}

func (files tree) with(more tree) tree {
	all := maps.Clone(files)
	maps.Copy(all, more)
	return all
}

// read returns what a folder shows, and apart from that its drafts.
func read(t *testing.T, root string) (shown tree, drafts []string) {
	shown = tree{}
	must(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == root {
			return err
		}
		name := path[len(root)+1:]
		delete(shown, filepath.Dir(name)+"/")
		switch {
		case strings.HasPrefix(entry.Name(), draftPrefix):
			drafts = append(drafts, path)
			return filepath.SkipDir
		case entry.IsDir():
			shown[name+"/"] = ""
		case entry.Type() == fs.ModeSymlink:
			target, _ := os.Readlink(path)
			shown[name] = "-> " + target
		default:
			content, _ := os.ReadFile(path)
			shown[name] = string(content)
		}
		return nil
	}))
	return shown, drafts
}

// expect also fails for a draft, inside the folder or beside it.
func (files tree) expect(t *testing.T, root string) {
	t.Helper()
	shown, _ := read(t, root)
	_, drafts := read(t, filepath.Dir(root))
	if !maps.Equal(shown, files) || len(drafts) > 0 {
		t.Fatalf("got %q and drafts %q, want %q", shown, drafts, files)
	}
}

// begin fills a draft.
func begin(ctx context.Context, from, to string, prune bool) (*folder.Arrival, error) {
	source, err := folder.Scan(from)
	if err != nil {
		return nil, err
	}
	arrival, err := folder.Begin(ctx, to, source.Listing, folder.Options{Prune: prune})
	if err != nil {
		return nil, err
	}
	for i, f := range source.Files {
		if f == nil {
			continue
		}
		err = copyFile(f.Path(), arrival, source.Listing.Entries[i])
		if err != nil {
			arrival.Close()
			return nil, err
		}
	}
	return arrival, nil
}

func copyFile(path string, arrival *folder.Arrival, e folder.Entry) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	file, err := arrival.Open(e)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = file.WriteAt(content, 0)
	return err
}

func receive(ctx context.Context, from, to string, prune bool) error {
	err := folder.CheckPath(to, prune)
	if err != nil {
		return err
	}
	arrival, err := begin(ctx, from, to, prune)
	if err != nil {
		return err
	}
	defer arrival.Close()
	_, err = arrival.Commit(ctx)
	return err
}

// weights returns a valid safetensors file that holds one byte.
func weights(value string) string {
	header := `{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}`
	return string([]byte{byte(len(header)), 0, 0, 0, 0, 0, 0, 0}) + header + value
}

// named returns a tree of the given files, with contents that are valid for any name.
func named(names, value string) tree {
	files := tree{}
	for name := range strings.FieldsSeq(names) {
		files[name] = weights(value)
	}
	return files
}
