_target_: optimize.learning.search.Search
