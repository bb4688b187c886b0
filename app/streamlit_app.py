"""The dashboard: `streamlit run app [-- --logdir DIR]`, or `gradwatch serve [DIR]`."""

import compare
import non_finite
import overview
import rules
import variables
from widgets.frame import Screen, run_app

run_app(
    {
        "overview": Screen("Overview", ":material/monitor_heart:", overview.draw),
        "variables": Screen("Variables", ":material/grid_on:", variables.draw),
        "non-finite": Screen("Non-finite", ":material/emergency_home:", non_finite.draw),
        "rules": Screen("Rules", ":material/rule:", rules.draw),
        "compare": Screen("Compare", ":material/compare_arrows:", compare.draw),
    }
)
