package folder

// An arrival goes on from the kept drafts for its target by moving their files into its own draft, path by path. So it does not
// matter what else has changed in the source, or which node sends it now, and no two receivers ever write to one file.
// Nothing here says that a kept byte is right: that is for the caller to find out, by the source's hashes.

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
)

// Kept returns, in order, the spans of the files that hold something from an earlier transfer. It may be anything.
// The caller must write all the other spans, and each of these that it has not found equal to the source.
func (a *Arrival) Kept() (spans []Span) {
	for i := range a.listing.Entries {
		spans = append(spans, a.kept[i]...)
	}
	return spans
}

// resume takes over what it can use, and frees the space of what nobody will. The draft has its folders, and no files yet.
func (a *Arrival) resume(ctx context.Context) error {
	err := a.takeFrom(ctx, a.home, a.target())
	if err != nil {
		return err
	}
	a.dropKept(func(d *draft) bool { return d.isExpired() })
	if a.target() != "." {
		return nil
	}

	// If the folder did not exist last time, the draft is beside it.
	parent, err := os.OpenRoot(filepath.Dir(a.home.Name()))
	if err != nil {
		return nil // this user cannot have made one there
	}
	defer parent.Close()
	return a.takeFrom(ctx, parent, filepath.Base(a.home.Name()))
}

// takeFrom goes through the kept drafts in home that are for the target.
func (a *Arrival) takeFrom(ctx context.Context, home *os.Root, target string) error {
	for _, d := range keptIn(home) {
		if !strings.HasPrefix(d.name, targetPrefix(target)) {
			continue
		}
		locked, err := d.awaitLock(ctx)
		if err != nil {
			return err
		}
		if !locked {
			continue
		}
		a.takeFiles(ctx, d)

		// The rest of another origin's draft may be shards that are being gathered here. This origin no longer has the rest of its own.
		superseded := strings.HasPrefix(d.name, commandPrefix(target, a.origin)) && ctx.Err() == nil
		if superseded {
			_ = d.remove() // as in repair
		} else {
			_ = d.retire()
		}
	}
	return ctx.Err()
}

// awaitLock waits for whoever is taking files from a kept draft, which is brief. It reports false if the draft has gone.
func (d *draft) awaitLock(ctx context.Context) (bool, error) {
	for d.isKept() {
		err := d.acquire()
		if !errors.Is(err, errTaken) {
			return err == nil, nil
		}
		err = pause(ctx, filepath.Join(d.home.Name(), d.name))
		if err != nil {
			return false, err
		}
	}
	return false, nil
}

func (a *Arrival) takeFiles(ctx context.Context, from *draft) {
	entries := map[string]int{}
	for i, e := range a.listing.Entries {
		if !e.Folder {
			entries[a.place(e)] = i
		}
	}
	own, err := a.home.Stat(a.name)
	if err != nil {
		return
	}

	for path, info := range from.files() {
		if ctx.Err() != nil {
			return
		}
		// Writing to a file that has a second name, as in a backup made of links, would change that too. And another user
		// could change a file of theirs after it has been verified.
		exclusive := statOf(info).Nlink == 1 && statOf(info).Uid == statOf(own).Uid
		entry, wanted := entries[path]
		if wanted && exclusive {
			_ = a.takeFile(from, path, entry) // what cannot be taken crosses again
		}
	}
}

// takeFile removes the file instead, if the arrival has as much of it already.
func (a *Arrival) takeFile(from *draft, path string, entry int) error {
	e := a.listing.Entries[entry]
	file, err := from.home.OpenFile(from.path(newName, path), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	spans := written(file, entry, e.Size)
	if TotalSize(spans) <= TotalSize(a.kept[entry]) {
		return from.home.Remove(from.path(newName, path))
	}

	// A new file shows which rights the result is to have, under today's umask and default ACL.
	model, err := a.home.OpenFile(a.drafted(e), os.O_RDONLY|os.O_CREATE, e.permissions())
	if err != nil {
		return err
	}
	defer model.Close()
	if a.kept[entry] == nil {
		a.kept[entry] = []Span{} // the file exists now, whatever follows
	}
	err = cmp.Or(copyRights(model, file), file.Truncate(e.Size))
	if err != nil {
		return err
	}
	err = renameAcross(from.home, from.path(newName, path), a.home, a.drafted(e))
	if err == nil {
		a.kept[entry] = spans
	}
	return err
}

// dropSuperseded follows a commit. Another run of the same command may have been interrupted meanwhile.
func (a *Arrival) dropSuperseded() {
	madeEqual := a.prune && !a.fresh
	a.dropKept(func(d *draft) bool {
		return madeEqual || strings.HasPrefix(d.name, commandPrefix(a.target(), a.origin))
	})
}

func (a *Arrival) dropKept(unwanted func(*draft) bool) {
	for _, d := range keptIn(a.home) {
		if unwanted(d) && d.acquire() == nil {
			_ = d.remove() // as in repair
		}
	}
}
