// Package abridge keeps the lists in errors and reports short.
package abridge

import (
	"fmt"
	"strings"
)

// List names the first so many items and counts the rest, as in "a, b and 3 more".
func List[T any](items []T, most int) string {
	var named []string
	for _, item := range items[:min(len(items), most)] {
		named = append(named, fmt.Sprint(item))
	}
	text := strings.Join(named, ", ")
	if len(items) > most {
		text += fmt.Sprintf(" and %d more", len(items)-most)
	}
	return text
}
