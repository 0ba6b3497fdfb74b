package site

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

var (
	east = Vicinity{Label: 1}
	west = Vicinity{Label: 2, Distance: 60 * time.Millisecond}
)

func TestOnlyPlainShortNamesAreValid(t *testing.T) {
	for _, name := range []string{"", "a", "us-east-1a", "rack_7.hall2", strings.Repeat("x", MaxName)} {
		if err := ValidateName(name); err != nil {
			t.Error(err)
		}
	}
	for _, name := range []string{"us east", "-a", "a,b", "zürich", "a\n", strings.Repeat("x", MaxName+1)} {
		if ValidateName(name) == nil {
			t.Errorf("%q is valid", name)
		}
	}
}

func TestNamesDivideNodesBeforeVicinitiesDo(t *testing.T) {
	for name, c := range map[string]struct {
		nodes []Node
		want  []int
	}{
		"vicinities":              {[]Node{{Vicinity: west}, {Vicinity: east}, {Vicinity: west}}, []int{0, 1, 0}},
		"no proof of distance":    {[]Node{{Vicinity: east}, {Vicinity: Vicinity{Label: 7}}, {}}, []int{0, 0, 0}},
		"names in one vicinity":   {[]Node{{Site: "a"}, {Site: "b"}, {Site: "a"}}, []int{0, 1, 0}},
		"one name, far apart":     {[]Node{{Site: "a", Vicinity: east}, {Site: "a", Vicinity: west}}, []int{0, 0}},
		"unnamed beside a name":   {[]Node{{Vicinity: west}, {Site: "a", Vicinity: east}, {Site: "b", Vicinity: west}}, []int{0, 1, 0}},
		"unnamed, far from names": {[]Node{{Site: "a", Vicinity: east}, {Vicinity: west}}, []int{0, 1}},
	} {
		if got := Divide(c.nodes); !slices.Equal(got, c.want) {
			t.Errorf("%s: %v, want %v", name, got, c.want)
		}
	}
}

func TestNamesAreProposedOnlyWhereTheyWouldHelp(t *testing.T) {
	for names, want := range map[[3]string]string{
		{"", "", ""}:           "site-1 on a, c; site-2 on b",
		{"", "paris", ""}:      "site-1 on a, c; paris on b",
		{"", "site-1", ""}:     "site-2 on a, c; site-1 on b",
		{"", "paris", "rome"}:  "rome on a, c; paris on b",
		{"x", "x", "x"}:        "x on a, c; site-2 on b",
		{"x", "paris", "x"}:    "",
		{"x", "paris", "rome"}: "",
	} {
		p := Propose([]Node{
			{Name: "c", Site: names[2], Vicinity: east}, {Name: "b", Site: names[1], Vicinity: west},
			{Name: "a", Site: names[0], Vicinity: east}, {Name: "unmeasured"},
		})
		got := ""
		if p != nil && p.RoundTrip == west.Distance {
			got = p.Settings("")
		}
		if got != want {
			t.Errorf("%q: %q, want %q", names, got, want)
		}
	}

	if p := Propose([]Node{{Name: "a", Vicinity: west}, {Name: "b", Vicinity: west}, {Name: "c"}}); p != nil {
		t.Errorf("nodes that are near each other get %v", p)
	}
}

func ExampleProposal_Settings() {
	nodes := []Node{{Name: "trainer", Vicinity: east}}
	for i := range 7 {
		nodes = append(nodes, Node{Name: fmt.Sprint("gpu", i), Vicinity: west})
	}
	fmt.Println(Propose(nodes).Settings("--site "))
	// Output: --site site-1 on gpu0, gpu1, gpu2, gpu3 and 3 more near them; --site site-2 on trainer
}
