package folder

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// A draft is a hidden folder that one receiver works in. These are the names inside it.
const (
	lockName    = "lock"    // locked while the receiver lives; a file, since NFS does not lock folders
	turnName    = "turn"    // exists while the receiver may change the folder that holds the draft
	newName     = "new"     // what is arriving
	keptName    = "kept"    // exists once the receiver has ended, and what is in new waits for the next
	oldName     = "old"     // what has made way for it
	journalName = "journal" // exists while only part of the change may have been made
	standInName = "stand-in"
	recordName  = "record" // what the stand-in was made from
)

// turnPoll is the longest pause between two looks at another receiver.
const turnPoll = 50 * time.Millisecond

var (
	errTaken   = errors.New("another process has the draft")
	errNoLocks = errors.New("the file system has no locks")
)

// draft is changed only by the process that holds its lock.
type draft struct {
	home *os.Root // the folder that holds it; no name or link leads out of that
	name string
	lock *os.File
}

func (d *draft) path(inner ...string) string { return filepath.Join(d.name, filepath.Join(inner...)) }

func (d *draft) has(inner ...string) bool { return exists(d.home, d.path(inner...)) }

func newDraft(home *os.Root, target, origin string) (*draft, error) {
	for {
		d := &draft{home: home, name: newDraftName(target, origin)}
		err := home.Mkdir(d.name, 0o700)
		if errors.Is(err, fs.ErrExist) {
			continue
		}
		if err != nil {
			return nil, err
		}
		err = d.acquire()
		switch {
		case err == nil, errors.Is(err, errNoLocks):
			return d, nil
		case !errors.Is(err, errTaken): // if it is taken, another receiver saw it before it was locked, and removes it
			_ = home.RemoveAll(d.name) // the first error says more
			return nil, err
		}
	}
}

// acquire takes the lock. The kernel gives it up when the process dies.
func (d *draft) acquire() error {
	lock, err := d.home.OpenFile(d.path(lockName), os.O_RDWR|os.O_CREATE, 0o600)
	if errors.Is(err, fs.ErrNotExist) {
		return errTaken
	}
	if err != nil {
		return err
	}
	err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	switch {
	case errors.Is(err, unix.ENOSYS), errors.Is(err, unix.ENOLCK), errors.Is(err, unix.EOPNOTSUPP):
		err = errNoLocks
	case errors.Is(err, unix.EWOULDBLOCK), err == nil && !d.isLock(lock):
		err = errTaken
	}
	if err != nil {
		lock.Close()
		return err
	}
	d.lock = lock
	return nil
}

// isLock is false if the last holder has removed the file since it was opened.
func (d *draft) isLock(file *os.File) bool {
	opened, openedErr := file.Stat()
	named, namedErr := d.home.Lstat(d.path(lockName))
	return openedErr == nil && namedErr == nil && os.SameFile(opened, named)
}

// release leaves the draft to the next receiver.
func (d *draft) release() {
	if d.lock != nil {
		d.lock.Close()
	}
}

func (d *draft) isNeededToUndo() bool { return d.has(journalName) || d.has(recordName) }

// clear deletes all that the draft holds under other names than these.
func (d *draft) clear(spared ...string) error {
	children, err := readFolder(d.home, d.name)
	for _, child := range children {
		if !slices.Contains(spared, child.Name()) {
			err = errors.Join(err, removeTree(d.home, d.path(child.Name())))
		}
	}
	return err
}

// remove deletes the draft, unless it is still needed to undo a change. The next receiver deletes whatever this leaves.
func (d *draft) remove() error {
	defer d.release()
	if d.isNeededToUndo() {
		return nil
	}
	d.endTurn()
	err := d.clear(lockName)
	if err != nil {
		return err
	}
	// The lock goes last, and is closed before its folder goes, since NFS keeps an open file under another name.
	_ = d.home.Remove(d.path(lockName))
	d.release()
	_ = d.home.Remove(d.name) // it fails if another receiver has just made a new lock, and then that one removes it
	return nil
}

// takeTurn waits until no other receiver is changing the folder. Each announces itself and then looks for the others,
// so of two that come at once, at least one sees the other and steps back.
func (d *draft) takeTurn(ctx context.Context) error {
	for {
		err := d.home.WriteFile(d.path(turnName), nil, 0o600)
		if err != nil {
			return err
		}
		rival, err := repairFolder(d.home, d.name, turnName)
		if err == nil && rival == "" {
			return nil
		}
		d.endTurn()
		if err != nil {
			return err
		}
		err = pause(ctx, rival)
		if err != nil {
			return err
		}
	}
}

func (d *draft) endTurn() {
	_ = d.home.Remove(d.path(turnName)) // at worst, others wait until this receiver has ended
}

// pause is of random length, so that two receivers do not keep stepping back together.
func pause(ctx context.Context, rival string) error {
	select {
	case <-time.After(rand.N(turnPoll)): //nolint:gosec // nothing depends on guessing it
		return nil
	case <-ctx.Done():
		return fmt.Errorf("waiting for the receiver that has %s: %w", rival, context.Cause(ctx))
	}
}
