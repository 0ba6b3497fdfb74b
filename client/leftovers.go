package client

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/dustin/go-humanize"

	"p2pd/internal/folder"
)

// maxLeftoversShown keeps the output readable where many transfers were given up.
const maxLeftoversShown = 4

// withLeftovers ends the error of a transfer into path with what is kept for its next run. For a full disk it also names what others have kept.
func withLeftovers(err error, path, origin string) error {
	leftovers := folder.Leftovers(path, origin)
	isFull := errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
	if !isFull {
		leftovers = slices.DeleteFunc(leftovers, func(l folder.Leftover) bool { return !l.Own })
	}
	if len(leftovers) == 0 {
		return err
	}
	return fmt.Errorf("%w; %s", err, strings.Join(describeLeftovers(leftovers), "; "))
}

// noteLeftovers follows a success, after which whatever is still kept is another transfer's.
func noteLeftovers(path, origin string) []string {
	leftovers := folder.Leftovers(path, origin)
	for i := range leftovers {
		leftovers[i].Own = false
	}
	return describeLeftovers(leftovers)
}

func describeLeftovers(leftovers []folder.Leftover) (notes []string) {
	for i, l := range leftovers {
		size := humanize.IBytes(uint64(l.Bytes))
		switch {
		case i == maxLeftoversShown:
			return append(notes, fmt.Sprintf("and %d more like it", len(leftovers)-i))
		case l.Own:
			notes = append(notes, fmt.Sprintf("%s is kept: run the same command to go on from there, or drop it with `rm -r %s`", size, shellWord(l.Path)))
		default:
			notes = append(notes, fmt.Sprintf("%s is kept for another transfer that was interrupted: run that again, or drop it with `rm -r %s`", size, shellWord(l.Path)))
		}
	}
	return notes
}

// shellWord quotes a path, so that a command with it that is pasted removes nothing else.
func shellWord(path string) string { return "'" + strings.ReplaceAll(path, "'", `'\''`) + "'" }
