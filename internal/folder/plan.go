package folder

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"

	"p2pd/internal/proto"
)

// maxNamesShown keeps an error about a model of many shards readable.
const maxNamesShown = 12

// plan is the steps that put a source into an existing folder, once nothing has been found to stand against them.
type plan struct {
	destination
	home *os.Root

	children map[string][]Entry  // what comes, by the folder that it goes into
	leftOut  map[string][]string // the names that the source has and could not send, likewise
	newModel bool

	steps     []step
	deleted   int      // files
	confusing []string // paths that stay and must not
}

func newPlan(home *os.Root, to destination) (*plan, error) {
	p := &plan{destination: to, home: home, children: map[string][]Entry{}, leftOut: map[string][]string{}}
	for _, e := range to.contents() {
		path := string(e.Path)
		p.children[filepath.Dir(path)] = append(p.children[filepath.Dir(path)], e)
		if !p.newModel && !e.Folder {
			w, ok := parseWeights(filepath.Base(path))
			p.newModel = ok && w.certain() || strings.HasSuffix(path, ".distcp")
		}
	}
	for _, note := range to.listing.Notes {
		path := string(note.Path)
		if note.LeftOut {
			p.leftOut[filepath.Dir(path)] = append(p.leftOut[filepath.Dir(path)], filepath.Base(path))
		}
	}

	err := p.merge(".")
	if err != nil {
		return nil, err
	}
	if len(p.confusing) > 0 {
		return nil, p.refusal()
	}
	slices.SortStableFunc(p.steps, func(a, b step) int { return int(a.Action - b.Action) })
	return p, nil
}

// merge plans a folder that both the source and the destination have.
func (p *plan) merge(folder string) error {
	if folder != "." && len(p.children[folder]) == 0 && !p.prune {
		return nil
	}
	err := p.enter(folder)
	if err != nil {
		return err
	}
	present, err := readFolder(p.home, folder)
	if err != nil {
		return p.wrap(folder, err)
	}
	others := map[string]fs.FileInfo{}
	for _, info := range present {
		others[info.Name()] = info
	}

	m := mix{coming: map[string]bool{}, oneFile: !p.listing.Folder, newModel: p.newModel}
	for _, e := range p.children[folder] {
		name := filepath.Base(string(e.Path))
		err := p.replace(others[name], e)
		if err != nil {
			return err
		}
		if !e.Folder {
			m.coming[name] = others[name] != nil
		}
		delete(others, name)
	}

	// What the source could not send is not known to be gone from it, so the copy that is here may be the only one.
	spared := map[string]bool{lostAndFound: true}
	for _, name := range p.leftOut[folder] {
		spared[name] = true
	}
	for _, info := range present {
		name := info.Name()
		switch {
		case others[name] == nil || isReserved(name):
		case p.prune && !spared[name]:
			err = p.delete(filepath.Join(folder, name), info)
		case !info.IsDir():
			m.staying = append(m.staying, name)
		}
		if err != nil {
			return err
		}
	}
	for _, name := range m.confusing() {
		p.confusing = append(p.confusing, filepath.Join(folder, name))
	}
	return nil
}

// enter checks that renames into and out of a folder can work, and repairs it.
func (p *plan) enter(folder string) error {
	err := checkWritable(p.home, folder)
	if err != nil {
		return p.wrap(folder, err)
	}
	if folder == "." {
		return nil
	}
	mount, err := isMount(p.home, folder)
	if err != nil {
		return p.wrap(folder, err)
	}
	if mount {
		return proto.Errorf(proto.Invalid, "%s is a mount point, which cannot change together with the folder that holds it", p.shown(folder))
	}
	inner, err := p.home.OpenRoot(folder)
	if err != nil {
		return p.wrap(folder, err)
	}
	defer inner.Close()
	_, err = repairFolder(inner, "", "")
	return err
}

// replace plans one entry of the source. old is what has its name now, or nil. A link is replaced, whatever it leads to.
func (p *plan) replace(old fs.FileInfo, e Entry) error {
	path := string(e.Path)
	switch {
	case old == nil:
	case old.IsDir() && e.Folder:
		return p.merge(path)
	case old.IsDir() == e.Folder || old.Mode().Type() == fs.ModeSymlink:
		p.steps = append(p.steps, step{Action: setAside, Path: path})
	case p.prune:
		err := p.delete(path, old)
		if err != nil {
			return err
		}
	default:
		return proto.Errorf(proto.Mismatch, "%s is in the way, since a file and a folder do not replace each other: %s", p.shown(path), p.remedy("it"))
	}
	p.add(e)
	return nil
}

func (p *plan) add(e Entry) {
	path := string(e.Path)
	if !e.Folder {
		p.steps = append(p.steps, step{Action: placeFile, Path: path})
		return
	}
	p.steps = append(p.steps, step{Action: makeFolder, Path: path, Mode: e.permissions()})
	for _, child := range p.children[path] {
		p.add(child)
	}
}

func (p *plan) delete(path string, info fs.FileInfo) error {
	p.steps = append(p.steps, step{Action: setAside, Path: path})
	return p.checkDeletable(path, info)
}

// checkDeletable also counts the files.
func (p *plan) checkDeletable(path string, info fs.FileInfo) error {
	if !info.IsDir() {
		p.deleted++
		return nil
	}
	err := p.enter(path)
	if err != nil {
		return err
	}
	children, err := readFolder(p.home, path)
	if err != nil {
		return p.wrap(path, err)
	}
	for _, child := range children {
		inner := &draft{home: p.home, name: filepath.Join(path, child.Name())}
		if isDraft(child.Name()) && inner.has(keptName) {
			continue
		}
		if isDraft(child.Name()) {
			return proto.Errorf(proto.Refused, "%s cannot be deleted while another receiver has a draft in it, %s", p.shown(path), child.Name())
		}
		err := p.checkDeletable(filepath.Join(path, child.Name()), child)
		if err != nil {
			return err
		}
	}
	return nil
}

// isOneRename reports whether the plan only adds or replaces one file.
func (p *plan) isOneRename() bool {
	last := p.steps[len(p.steps)-1]
	replaces := len(p.steps) == 2 && p.steps[0].Path == last.Path && !isFolderIn(p.home, last.Path)
	return last.Action == placeFile && (len(p.steps) == 1 || replaces)
}

func (p *plan) wrap(path string, err error) error {
	return fmt.Errorf("writing %s: %w", p.shown(path), withoutPath(err))
}

func (p *plan) refusal() error {
	names := p.confusing
	if len(names) > maxNamesShown {
		names = append(names[:maxNamesShown:maxNamesShown], fmt.Sprintf("%d more", len(names)-maxNamesShown))
	}
	them := english.PluralWord(len(p.confusing), "it", "them")
	return proto.Errorf(proto.Mismatch, "%s holds %s, which a loader could take with what is coming or in its place: %s",
		p.shown("."), english.WordSeries(names, "and"), p.remedy(them))
}

// remedy says how to get past what is in the way. The sender reads it too.
func (p *plan) remedy(them string) string {
	if p.prune || p.namedFile {
		return fmt.Sprintf("remove %s, or choose another folder", them)
	}
	doomed := "that the source lacks"
	if !p.listing.Folder {
		doomed = "but " + p.file
	}
	return fmt.Sprintf("remove %s, choose another folder, or receive with --delete, which removes everything there %s", them, doomed)
}
