package proto

import (
	"encoding/json"
	"strings"

	"p2pd/internal/wire"
)

// Longer texts of a label are cut, and further roles dropped.
const maxDescription, maxRole, maxRoles = 256, 64, 16

// Label is what a client says about one of its ranks, so that status can explain the group in the program's own words.
// It changes nothing about how the group forms or moves data.
type Label struct {
	// Description says what the group is for, as PyTorch's group_desc does.
	Description string `json:"description,omitempty"`
	// Family is shared by groups that do one job together, such as those of a key-value store. Status shows them as one.
	Family string `json:"family,omitempty"`
	// Roles name the group's ranks, in order, as in "worker 2".
	Roles []string `json:"roles,omitempty"`
	// Standby says that this rank posts its receives ahead of need, so that one with no message yet is not a wait.
	Standby bool `json:"standby,omitempty"`
}

// Role returns the name of a rank, or "" if it has none.
func (l Label) Role(rank int) string {
	if rank < 0 || rank >= len(l.Roles) {
		return ""
	}
	return l.Roles[rank]
}

// Bounded returns the label with each part cut to its limit.
func (l Label) Bounded() Label {
	bounded := Label{Description: cut(l.Description, maxDescription), Family: cut(l.Family, maxFamily), Standby: l.Standby}
	for _, role := range l.Roles[:min(len(l.Roles), maxRoles)] {
		bounded.Roles = append(bounded.Roles, cut(role, maxRole))
	}
	return bounded
}

// maxFamily is as long as a group's name may be, since a family's stands in for those of its groups.
const maxFamily = 1 << 10

// cut copies the text, so that a long one is not kept alive, and leaves no half of a character at its end.
func cut(text string, size int) string {
	return strings.Clone(strings.ToValidUTF8(text[:min(len(text), size)], ""))
}

// SetLabel replaces the label of a rank, which may still be joining. Text is a Label as JSON. It has no answer.
type SetLabel struct {
	Group uint64
	Text  string
}

// NewSetLabel returns the frame that gives a rank this label.
func NewSetLabel(group uint64, label Label) SetLabel {
	text, _ := json.Marshal(label.Bounded()) // Strings and a bool always have an encoding.
	return SetLabel{group, string(text)}
}

// Label returns an empty label if the text is malformed, since that is no reason to end a job.
func (f SetLabel) Label() Label {
	var label Label
	err := json.Unmarshal([]byte(f.Text), &label)
	if err != nil {
		return Label{}
	}
	return label.Bounded()
}

func (f SetLabel) Append(to []byte) []byte {
	return finish(to, begin(to, KindLabel).U64(f.Group).Text(f.Text))
}

func (f *SetLabel) Parse(r *wire.Reader) { *f = SetLabel{r.U64(), r.Text()} }
