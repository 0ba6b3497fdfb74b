package folder

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
)

// maxBystanders bounds the names that a stand-in links and the change does not touch. They take about a second.
const maxBystanders = 100_000

// Commit puts the files in place, all or none, and returns how many others it deleted. Once the change has begun, ctx does not stop it.
func (a *Arrival) Commit(ctx context.Context) (deleted int, err error) {
	err = a.syncFiles(ctx)
	if err != nil {
		return 0, err
	}
	err = a.enter(ctx)
	if err != nil {
		return 0, err
	}
	defer a.endTurn()
	if a.fresh {
		deleted, err = a.commitFresh(ctx)
	} else {
		deleted, err = a.commitInto()
	}
	if err == nil {
		a.dropSuperseded()
	}
	return deleted, err
}

func (a *Arrival) commitFresh(ctx context.Context) (deleted int, err error) {
	if !isFolder(a.folder) {
		err = a.home.Rename(a.path(newName), filepath.Base(a.folder))
		syncFolder(a.home, ".")
		return 0, a.wrap(a.listing.Entries[0], err)
	}

	// The folder has been made meanwhile, perhaps by another receiver of the same source.
	inside, err := open(ctx, a.destination)
	if err != nil {
		return 0, err
	}
	defer inside.Close()
	err = inside.enter(ctx)
	if err != nil {
		return 0, err
	}
	err = os.Rename(filepath.Join(a.home.Name(), a.path(newName)), filepath.Join(inside.home.Name(), inside.path(newName)))
	if err != nil {
		return 0, a.wrap(a.listing.Entries[0], err)
	}
	return inside.commitInto()
}

// commitInto plans again, since the folder may have changed during the transfer.
func (a *Arrival) commitInto() (deleted int, err error) {
	p, err := newPlan(a.home, a.destination)
	if err != nil || len(p.steps) == 0 {
		return 0, err
	}
	if p.isOneRename() {
		path := p.steps[0].Path
		err = a.home.Rename(a.path(newName, path), path)
		syncFolder(a.home, filepath.Dir(path))
	} else {
		err = change(journal{a.draft, p.steps})
	}
	if err != nil {
		return 0, fmt.Errorf("writing %s: %w", a.Path(), withoutPath(err))
	}
	return p.deleted, nil
}

// change takes a journal's steps, behind a stand-in if there can be one.
func change(j journal) error {
	s, err := newStandIn(j.home.Name(), maxBystanders+len(j.steps))
	if err != nil {
		return changeInView(j)
	}
	defer s.close()
	err = s.show()
	if err != nil {
		return changeInView(j)
	}

	err = j.open()
	if err == nil {
		err = j.apply()
	}
	if err != nil && j.has(journalName) {
		undoErr := j.undo(false)
		if undoErr != nil {
			return unrepaired(err, undoErr) // the stand-in stays, so the old contents are what is seen
		}
	}
	withdrawErr := s.withdraw()
	if withdrawErr != nil {
		return withdrawErr // likewise
	}

	// The outcome is in place. If the rest fails, the next receiver does it.
	_ = s.settle()
	if err == nil {
		_ = j.close()
	}
	return err
}

func changeInView(j journal) error {
	err := j.open()
	if err != nil {
		return err
	}
	err = j.apply()
	if err == nil {
		_ = j.close() // the change is whole, which the next receiver will see
		return nil
	}
	undoErr := j.undo(false)
	if undoErr != nil {
		return unrepaired(err, undoErr)
	}
	return err
}

func unrepaired(err, undoErr error) error {
	return fmt.Errorf("%s; undoing the change failed too (%s), and the next `recv` or `fetch` here tries that again", err.Error(), undoErr.Error())
}
