package doctor

import (
	"fmt"
	"maps"
	"slices"

	"p2pd/internal/abridge"
	"p2pd/internal/observe/advice"
)

// checkSites holds the members' --site names against the round trips that they have measured.
func (e *exam) checkSites(f *findings) {
	finding, remedy := advice.Sites(e.Live)
	if finding != "" {
		f.warn("sites", finding, remedy)
		return
	}

	names, vicinities := map[string]bool{}, map[uint64]bool{}
	for _, m := range e.Live {
		if m.Site != "" && m.Vicinity.Measured() {
			names[m.Site], vicinities[m.Vicinity.Key()] = true, true
		}
	}
	listed := abridge.List(slices.Sorted(maps.Keys(names)), maxNamesShown)
	switch {
	case len(names) > len(vicinities):
		f.tip("sites", fmt.Sprintf("%s: these are %d names, but the round trips show %s", listed, len(names), count(len(vicinities), "site")),
			"Give nodes that are near each other one --site, unless the link between them is slow.")
	case len(names) > 0:
		f.ok("sites", listed+": the round trips agree")
	}
}
