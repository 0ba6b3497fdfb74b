package folder

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// Repair puts right what killed receivers have left at path and beside it, and keeps or removes their drafts.
func Repair(ctx context.Context, path string) error {
	path, err := clean(path)
	if err != nil {
		return err
	}
	if !isFolder(path) {
		path = filepath.Dir(path)
	}
	folder, err := resolve(path)
	if err != nil {
		return nil // nobody has written there
	}
	home, err := openHome(ctx, folder)
	if err != nil {
		return err
	}
	defer home.Close()
	_, err = repairFolder(home, "", "")
	if err != nil {
		return err
	}

	// The draft of a folder that did not exist yet is beside it. It has nothing to undo, so it is no reason to fail.
	parent, err := os.OpenRoot(filepath.Dir(folder))
	if err == nil {
		_, _ = repairFolder(parent, "", "")
		parent.Close()
	}
	return nil
}

// openHome opens the folder itself, and never a stand-in for it. Its path has no links.
func openHome(ctx context.Context, path string) (*os.Root, error) {
	for {
		home, err := os.OpenRoot(path)
		if err != nil {
			return nil, err
		}
		inPlace, err := awaitInPlace(ctx, home)
		if inPlace {
			return home, nil
		}
		home.Close()
		if err != nil {
			return nil, err
		}
	}
}

// awaitInPlace waits until neither home nor a folder above it has a stand-in, and reports whether home's path leads to it then.
func awaitInPlace(ctx context.Context, home *os.Root) (bool, error) {
	for path := home.Name(); path != "/"; path = filepath.Dir(path) {
		err := awaitNoStandIn(ctx, path)
		if err != nil {
			return false, err
		}
	}
	opened, err := home.Stat(".")
	if err != nil {
		return false, err
	}
	named, err := os.Stat(home.Name())
	return err == nil && os.SameFile(opened, named), err
}

func awaitNoStandIn(ctx context.Context, path string) error {
	name := filepath.Base(path)
	parent, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return nil // this user cannot have made one there
	}
	defer parent.Close()
	for exists(parent, standInDraft(name)) {
		rival, err := repairFolder(parent, "", filepath.Join(standInName, name))
		if err != nil || rival == "" {
			return err
		}
		err = pause(ctx, rival)
		if err != nil {
			return err
		}
	}
	return nil
}

// repairFolder deals with the drafts in home whose receivers have died. It returns a live one, other than own, that holds
// the name sign, or else nothing.
func repairFolder(home *os.Root, own, sign string) (rival string, err error) {
	names, err := draftsIn(home)
	if err != nil {
		return "", err
	}
	for _, name := range names {
		d := &draft{home: home, name: name}
		if name == own || d.isKept() {
			continue
		}
		shown := filepath.Join(home.Name(), name)
		lockErr := d.acquire()
		switch {
		case lockErr == nil:
			err = d.repair()
		case sign == "" || !d.has(sign):
		case errors.Is(lockErr, errTaken):
			rival = shown
		default:
			err = fmt.Errorf("%w, so its receiver may be alive; if it is not, the folder is half written: delete the draft, and receive again", withoutPath(lockErr))
		}
		if err != nil {
			return "", fmt.Errorf("repairing what %s left: %w", shown, err)
		}
	}
	return rival, nil
}

// draftsIn leaves out those of other users, who could otherwise have this one move files for them.
// The folder's owner can do that anyway, and is the owner of everything on some network file systems.
func draftsIn(home *os.Root) (drafts []string, err error) {
	folder, err := home.Open(".")
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	homeInfo, err := folder.Stat()
	if err != nil {
		return nil, err
	}
	names, err := folder.Readdirnames(0)
	for _, name := range names {
		if !isDraft(name) {
			continue
		}
		info, err := home.Lstat(name)
		switch {
		case err != nil: // it has just been removed
		case statOf(info).Uid != uint32(os.Geteuid()) && statOf(info).Uid != statOf(homeInfo).Uid:
		case info.IsDir() && !isBare(home, name):
			drafts = append(drafts, name)
		default:
			_ = removeTree(home, name) // it has no lock, and nothing to undo
		}
	}
	return drafts, err
}

// isBare recognises the folder that an earlier release was receiving. Its names are the source's, even one such as "journal".
func isBare(home *os.Root, name string) bool {
	d := &draft{home: home, name: name}
	return earlierForm.MatchString(name) && (!d.has(lockName) || !isFolderIn(home, d.path(newName)))
}

// repair ends what the draft's receiver began, and releases the draft.
func (d *draft) repair() error {
	err := d.repairStandIn()
	if err == nil {
		err = d.repairJournal(false)
	}
	_ = d.retire() // what cannot be deleted is hidden, and in nobody's way
	return err
}

// repairJournal undoes the draft's change. One that was finished stays, unless a stand-in has kept it from being seen.
func (d *draft) repairJournal(unseen bool) error {
	j := journal{draft: d}
	err := load(d.home, d.path(journalName), &j.steps)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if j.finished() && !unseen {
		return j.close()
	}
	return j.undo(true)
}
