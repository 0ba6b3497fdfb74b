package folder

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"

	"github.com/zeebo/xxh3"
)

// draftPrefix starts the name of every draft. No such name is ever sent.
const draftPrefix = ".p2pd-partial-"

// Only a name of one of these forms is p2pd's to remove. Any other is the user's, whatever it starts with.
var (
	// arrivalForm is a hash of the target, one of the origin, and a random number.
	arrivalForm = regexp.MustCompile(`^\.p2pd-partial(-[0-9a-f]{8}){3}$`)
	// standInForm is also that of a file of a profile's dump.
	standInForm = regexp.MustCompile(`^\.p2pd-partial-[0-9a-f]{16}$`)
	// earlierForm is what earlier releases left: the arriving file or folder itself, with no sign of where it was to go.
	earlierForm = regexp.MustCompile(`^\.p2pd-partial-[A-Z2-7]{26}$`)
)

func isReserved(name string) bool { return strings.HasPrefix(name, draftPrefix) }

func isDraft(name string) bool {
	return isReserved(name) && (arrivalForm.MatchString(name) || standInForm.MatchString(name) || earlierForm.MatchString(name))
}

// targetPrefix starts the names of the drafts for one target: a name in the folder that holds them, or "." for that folder.
// A draft's name says what it is for because a name, unlike a file's content, survives any crash with no sync.
func targetPrefix(target string) string {
	return fmt.Sprintf("%s%08x-", draftPrefix, uint32(xxh3.HashString(target)))
}

// commandPrefix starts the names of the drafts that runs of one command make.
func commandPrefix(target, origin string) string {
	return fmt.Sprintf("%s%08x-", targetPrefix(target), uint32(xxh3.HashString(origin)))
}

func newDraftName(target, origin string) string {
	return fmt.Sprintf("%s%08x", commandPrefix(target, origin), rand.Uint32()) //nolint:gosec // mkdir refuses a name that is taken
}

// standInDraft names the draft of a folder's stand-in, so that others can look for one without listing the parent.
func standInDraft(folder string) string {
	return fmt.Sprintf("%s%016x", draftPrefix, xxh3.HashString(folder))
}
