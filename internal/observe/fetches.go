package observe

import (
	"cmp"
	"maps"
	"slices"

	"p2pd/internal/proto"
)

// A status has maxFetchesBytes of its own node's fetches, and as much of the other nodes'. Each of those sends reportedFetchesBytes.
const maxFetchesBytes, reportedFetchesBytes = 128 << 10, 8 << 10

// mostTellingFetches keeps those that fit, and counts the rest.
// Downloads come first, those that have been idle longest at the top, and then the longest waits.
func mostTellingFetches(all []proto.FetchStatus, bytes int) (kept []proto.FetchStatus, unlisted int) {
	slices.SortStableFunc(all, func(a, b proto.FetchStatus) int {
		return cmp.Or(
			falseFirst(a.State == proto.FetchWaiting, b.State == proto.FetchWaiting),
			cmp.Compare(int(b.IdleSeconds), int(a.IdleSeconds)), // whole seconds, so that healthy rows keep their places in top
			cmp.Compare(b.Seconds, a.Seconds),
		)
	})
	kept = fit(all, bytes)
	return kept, len(all) - len(kept)
}

// othersFetches gathers what the other nodes have reported.
func (o *Observer) othersFetches(summaries map[string]nodeSummary) (kept []proto.FetchStatus, unlisted int) {
	all := []proto.FetchStatus{}
	unreported := 0
	for _, node := range slices.Sorted(maps.Keys(summaries)) {
		if node != o.name {
			all = append(all, summaries[node].Fetches...)
			unreported += summaries[node].UnlistedFetches
		}
	}
	kept, unlisted = mostTellingFetches(all, maxFetchesBytes)
	return kept, unlisted + unreported
}
