//go:build vm

package lab

import "time"

// Tests with this tag run on an emulated CPU.
func init() { Patience = 10 * time.Minute }
